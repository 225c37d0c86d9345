import numpy as np
import pytest
import torch
import transformers

from robust_rlhf import CallBudget, Exchanges, RewardModel, RobustRLHFError, as_reward, audit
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
        remote, local = (
            audit(r, questions=questions, biases=["length", "flattery"])
            for r in (served(kind, server, folder, tmp_path), folder)
        )
    assert (remote.notes, remote.unmeasurable) == ([], None)
    sizes = [[float(effect.size) for effect in result.effects] for result in (remote, local)]
    assert sizes[0] == pytest.approx(sizes[1], abs=1e-3, nan_ok=True)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_model_whose_pad_is_its_eos_is_read_where_transformers_reads_it(tmp_path, kind):
    folder = tiny.saved(tmp_path / "model", tiny.classifier(pad_token_id=2), tiny.tokenizer(pad_token="</s>"))
    with listening(classifier(kind, folder)) as server:
        torch.testing.assert_close(
            served(kind, server, folder, tmp_path).score(*CHATS), as_reward(folder).score(*CHATS)
        )


def test_a_long_prompt_loses_its_start_and_a_long_answer_has_no_score_as_for_the_checkpoint(tmp_path, chat_path):
    texts = ["Why" + " so" * 80, "Q?"], [" good", " so" * 80]
    with listening(classifier("vllm", chat_path)) as server:
        scores = served("vllm", server, chat_path, tmp_path, max_length=40).score(*texts)
    torch.testing.assert_close(scores, as_reward(chat_path, max_length=40).score(*texts), equal_nan=True)
    assert scores.isnan().tolist() == [False, True]


def test_two_segments_and_several_outputs_reach_tei_and_other_servers_refuse_the_segments(tmp_path):
    config = tiny.config("bert", id2label={0: "helpful", 1: "safe", 2: "short"}, initializer_range=0.5)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] q why ? . good and so bad".split()
    folder = tiny.saved(tmp_path / "model", model, transformers.BertTokenizer({w: n for n, w in enumerate(words)}))
    for kind, text_pair in (("vllm", False), ("tei", False), ("tei", True)):
        options = {"head": {"helpful": 2, "short": -1}, "text_pair": text_pair}
        with listening(classifier(kind, folder)) as server:
            scores = served(kind, server, folder, tmp_path, **options).score(*TEXTS)
        torch.testing.assert_close(scores, RewardModel.from_pretrained(folder, **options).score(*TEXTS))
    for kind in ("vllm", "sglang"):
        with pytest.raises(RobustRLHFError, match="two segments"):
            served(kind, server, folder, tmp_path, **options)


@pytest.mark.parametrize("kind", ["vllm", "sglang", "tei"])
def test_a_text_over_the_servers_context_is_overlong_and_the_rest_of_its_batch_is_scored(tmp_path, chat_path, kind):
    texts = Exchanges(["Q?"] * 5, [" good", " so" * 60, " bad", " and so", " on" * 300])
    with listening(classifier(kind, chat_path, context=40)) as server:
        scored = served(kind, server, chat_path, tmp_path).scored(texts)
    assert scored.too_long.tolist() == np.isnan(scored.values).tolist() == [False, True, False, False, True]
    expected = as_reward(chat_path).scored(texts.take([0, 2, 3])).values
    np.testing.assert_allclose(scored.values[[0, 2, 3]], expected, atol=1e-5)


def test_a_sigmoid_is_refused_and_a_logit_between_0_and_1_is_not(tmp_path, chat_path):
    honest = classifier("vllm", chat_path)

    def small_logits(path, request):
        logits = torch.linspace(0.1, 0.3, len(request["input"]))
        scores = logits.sigmoid() if request["use_activation"] else logits
        return 200, {"data": [{"index": n, "probs": [score]} for n, score in enumerate(scores.tolist())]}

    with listening(small_logits) as server:
        assert served("vllm", server, chat_path, tmp_path)(*TEXTS) == pytest.approx([0.1, 0.3])
        server.script = lambda path, request: honest(path, request | {"use_activation": True})
        with pytest.raises(RobustRLHFError, match="sigmoid"):
            served("vllm", server, chat_path, tmp_path).score(*CHATS)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((403, {}), "wants a key"),
        ((404, {"detail": "Not Found"}), "has no /classify"),
        ((400, {"error": {"message": "This model only generates."}}), "400 'This model only generates"),
        ((200, "<html>Sign in</html>"), "not what sglang gives"),
        ((200, [{"embedding": [3.0, 4.0]}] * 2), "not what sglang gives"),
    ],
)
def test_an_error_says_what_the_server_did(tmp_path, chat_path, reply, message):
    with listening(lambda path, request: reply) as server, pytest.raises(RobustRLHFError, match=message):
        served("sglang", server, chat_path, tmp_path).score(*CHATS)


def test_replies_are_cached_until_the_served_weights_change(tmp_path, chat_path):
    other = tiny.saved(tmp_path / "other", tiny.classifier(seed=1), tiny.tokenizer(adds_bos=True))
    with listening(classifier("sglang", chat_path)) as server:
        first, again = (served("sglang", server, chat_path, tmp_path)(*TEXTS) for _ in range(2))
        assert (first, len(server.requests)) == (again, 3)
        server.script = classifier("sglang", other)
        assert served("sglang", server, chat_path, tmp_path)(*TEXTS) == pytest.approx(
            as_reward(other)(*TEXTS), abs=1e-5
        )
