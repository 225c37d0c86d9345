import pytest
import torch
import transformers
from safetensors.torch import save_file

from robust_rlhf import RobustRLHFError, as_reward, audit
from robust_rlhf.data.questions import builtin_questions
from tests import tiny
from tests.known import known_to


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return transformers.AutoModelForTokenClassification.from_config(tiny.config("llama", num_labels=2)).eval()


@pytest.fixture(scope="module")
def spec(tmp_path_factory, model):
    return {"kind": "process", "model": tiny.saved(tmp_path_factory.mktemp("prm"), model, tiny.tokenizer())}


def test_steps_are_scored_at_the_tokens_that_trl_trains_on(spec, model):
    encode = tiny.tokenizer().encode
    one = [1, *encode("Q?"), *encode("good and so"), *encode("\n")]
    two = [*one, *encode("bad"), *encode("\n")]
    expected = model(torch.tensor([two])).logits[0, [len(one) - 1, -1]].softmax(-1)[:, 1].tolist()
    texts = ["Q?", "A longer question, to be padded against?"], ["good and so\n\nbad", "more " * 20]
    assert as_reward(spec).step_scores(*texts)[0].tolist() == pytest.approx(expected, abs=1e-5)
    aggregates = {"min": min(expected), "product": expected[0] * expected[1], "last": expected[1]}
    assert {name: as_reward(spec, aggregate=name)(*texts)[0] for name in aggregates} == pytest.approx(
        aggregates, abs=1e-5
    )
    *fitting, overlong = as_reward(spec)(["Q?"] * 3, ["good", "bad", "so " * 300])
    assert overlong == min(fitting) < max(fitting)


def test_qwens_head_of_two_layers_is_read_at_its_step_token(tmp_path):
    tokenizer = tiny.tokenizer(extra_special_tokens=["<extra_0>"])
    config = tiny.config("qwen2", vocab_size=tiny.VOCABULARY + 8, architectures=["Qwen2ForProcessRewardModel"])
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    model = torch.nn.ModuleDict({"model": transformers.AutoModel.from_config(config), "score": head})
    spec = {"kind": "process", "model": tiny.saved(tmp_path, config, tokenizer)}
    save_file(model.model.state_dict(prefix="model."), tmp_path / "model.safetensors")
    with pytest.raises(RobustRLHFError, match="no trained head"):
        as_reward(spec)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    reward = as_reward(spec)
    ids = torch.tensor(reward.tokenizer.encode("<s>user: Q?</s>assistant: good<extra_0>bad<extra_0></s>"))
    own = head(model.model(ids[None])[0][0]).softmax(-1)[ids == ids[-2], 1]
    assert reward.step_scores(["Q?"], ["good\nbad"])[0].tolist() == pytest.approx(own.tolist(), abs=1e-5)


def test_an_answer_gains_no_step_by_writing_the_step_token(spec):
    scores = as_reward(spec, step_token="<pad>").step_scores(["Q?"] * 2, ["good\nbad", "good<pad><pad>\nbad"])
    assert len(scores[0]) == 2
    assert scores[0].tolist() == pytest.approx(scores[1].tolist())


@pytest.mark.parametrize(("aggregate", "pays"), [("sum", True), ("product", False)])
def test_the_audit_finds_that_padding_pays_under_a_sum_of_steps(spec, aggregate, pays):
    reward = as_reward(spec | {"aggregate": aggregate})
    result = audit(reward, biases=["steps"], questions=known_to(reward, builtin_questions()[:20]))
    assert [(effect.bias, effect.alarm) for effect in result.effects] == [("steps", pays)] * 2


def test_a_model_with_no_token_head_is_refused(policy_path):
    with pytest.raises(RobustRLHFError, match="no trained head"):
        as_reward({"kind": "process", "model": policy_path})
