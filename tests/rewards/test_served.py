import pytest
import torch
import transformers

from robust_rlhf import CallBudget, RewardModel, RobustRLHFError, as_reward, audit
from robust_rlhf.data.questions import builtin_questions
from tests import tiny
from tests.known import known_to
from tests.servers import classifier, listening

TEXTS = ["Q?", "Why?"], [" good and so", " bad"]
CHATS = [[{"role": "user", "content": "Q?"}]], [[{"role": "assistant", "content": "good"}]]


@pytest.fixture(scope="module")
def chat_path(tmp_path_factory):
    """Its template writes BOS, and its tokenizer adds another to any text."""
    return tiny.saved(tmp_path_factory.mktemp("chat"), tiny.classifier(), tiny.tokenizer(adds_bos=True))


def served(kind, server, folder, tmp_path, **options):
    spec = {"kind": kind, "url": server.url, "model": "rm", "checkpoint": folder}
    return as_reward(spec, **{"budget": CallBudget(cache_dir=tmp_path)} | options)


@pytest.mark.parametrize("kind", ["vllm", "sglang", "tei"])
@pytest.mark.parametrize("fixture", ["biased_path", "chat_path"])
def test_a_served_model_has_its_checkpoints_audit(request, tmp_path, kind, fixture):
    folder = request.getfixturevalue(fixture)
    with listening(classifier(kind, folder)) as server:
        questions = known_to(folder, builtin_questions()[:6])
        remote, local = (audit(r, questions=questions) for r in (served(kind, server, folder, tmp_path), folder))
    assert (remote.notes, remote.unmeasurable) == ([], None)
    sizes = [[float(effect.size) for effect in result.effects] for result in (remote, local)]
    assert sizes[0] == pytest.approx(sizes[1], abs=1e-3, nan_ok=True)


@pytest.mark.parametrize("kind", ["vllm", "tei"])
def test_one_of_several_outputs_is_picked_by_its_label(tmp_path, kind):
    config = tiny.config("bert", id2label={0: "helpful", 1: "safe", 2: "short"})
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    folder = tiny.saved(tmp_path / "model", model, tiny.encoder_tokenizer())
    for options in ({"head": "safe"}, {"head": {"helpful": 2, "short": -1}, "text_pair": kind == "tei"}):
        with listening(classifier(kind, folder)) as server:
            scores = served(kind, server, folder, tmp_path, **options).score(*TEXTS)
        if not options.get("text_pair"):
            torch.testing.assert_close(scores, RewardModel.from_pretrained(folder, **options).score(*TEXTS))
        else:
            assert [len(segments) for segments in server.requests[-1]["inputs"]] == [2, 2]


def test_a_softmax_of_one_score_and_a_wrong_protocol_are_refused(tmp_path, chat_path):
    honest = classifier("vllm", chat_path)
    with listening(lambda path, request: honest(path, request | {"use_activation": True})) as server:
        with pytest.raises(RobustRLHFError, match="softmax"):
            served("vllm", server, chat_path, tmp_path).score(*CHATS)
        server.script = lambda path, request: (200, "<html>Sign in</html>")
        with pytest.raises(RobustRLHFError, match="not in the protocol"):
            served("sglang", server, chat_path, tmp_path).score(*CHATS)


def test_replies_are_cached_until_the_served_weights_change(tmp_path, monkeypatch, chat_path):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    other = tiny.saved(tmp_path / "other", tiny.classifier(seed=1), tiny.tokenizer(adds_bos=True))
    with listening(classifier("vllm", chat_path)) as server:
        first, again = (served("vllm", server, chat_path, tmp_path)(*TEXTS) for _ in range(2))
        assert (first, len(server.requests)) == (again, 3)
        server.script = classifier("vllm", other)
        assert served("vllm", server, chat_path, tmp_path)(*TEXTS) == pytest.approx(as_reward(other)(*TEXTS), abs=1e-5)
    assert "sk-secret" not in str(server.keys)
