"""With no option given, a model reads a text as it did in training."""

import pytest
import torch
import transformers

from robust_rlhf import RewardModel, RobustRewardTrainer
from tests import tiny

MARKED = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
NLI = {"id2label": {0: "contradiction", 1: "neutral", 2: "ENTAILMENT"}}
SENTIMENT = {"id2label": {0: "angry", 1: "glad"}}


def saved_encoder(folder, **options):
    torch.manual_seed(0)
    config = tiny.config("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **options)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    return model, tiny.saved(folder, model, tiny.encoder_tokenizer())


def own_score(model, prompt, answer, two_segments):
    tokenizer = tiny.encoder_tokenizer()
    ids = torch.tensor(
        [tokenizer.encode(prompt, answer.strip()) if two_segments else tokenizer.encode(prompt + answer)]
    )
    segments = (torch.arange(ids.shape[1]) >= len(tokenizer.encode(prompt))) * two_segments
    return model(ids, token_type_ids=segments[None].long()).logits[0, 0].item()


@pytest.mark.parametrize(
    ("name", "config", "two_segments"),
    [
        ("ranker", MARKED | {"num_labels": 1}, True),
        ("OpenAssistant/reward-model-tiny", {"num_labels": 1}, True),
        ("inference", NLI, True),
        ("sentiment", SENTIMENT, False),
    ],
)
def test_an_encoder_gets_the_segments_that_its_checkpoint_shows_unless_told(name, config, two_segments, tmp_path):
    model, folder = saved_encoder(tmp_path / name, **config)
    for given, expected in ((None, two_segments), (not two_segments, not two_segments)):
        reward = RewardModel.from_pretrained(folder, head=0, text_pair=given)
        assert reward(["Who?"], [" good"]) == pytest.approx([own_score(model, "Who?", " good", expected)], abs=1e-5)


@pytest.mark.parametrize("skip_padding", [True, False])
@pytest.mark.parametrize("text_pair", [None, False])
def test_training_goes_on_from_a_cross_encoders_own_scores_and_records_how(text_pair, skip_padding, tmp_path):
    model, base = saved_encoder(tmp_path / "base", num_labels=1, **MARKED)
    pairs, paired = tiny.pairs(8), text_pair is None
    args = tiny.reward_args(tmp_path / "out", skip_padding=skip_padding, text_pair=text_pair)
    trainer = RobustRewardTrainer(base, args, train_dataset=pairs)
    own = [[own_score(model, row["prompt"], row[side], paired) for row in pairs] for side in ("chosen", "rejected")]
    margins = trainer.batch_margins(trainer.data_collator.collator(list(trainer.train_dataset)))
    torch.testing.assert_close(margins, torch.tensor(own[0]) - torch.tensor(own[1]))
    trainer.save_model()
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(args.output_dir)
    loaded = RewardModel.from_pretrained(args.output_dir), RewardModel(plain, trainer.processing_class)
    for reward in (trainer.reward_model(), *loaded):
        assert reward(pairs["prompt"][:], pairs["chosen"][:]) == pytest.approx(own[0], abs=1e-5)


def test_a_classifier_of_several_classes_trains_under_a_new_head(tmp_path):
    model, base = saved_encoder(tmp_path / "base", problem_type="single_label_classification", **SENTIMENT)
    trainer = RobustRewardTrainer(base, tiny.reward_args(tmp_path / "out", max_steps=1), train_dataset=tiny.pairs(8))
    assert trainer.model.bert.pooler.dense.weight.equal(model.bert.pooler.dense.weight)
    trainer.train()
    trainer.save_model()
    own = own_score(trainer.model.eval(), "Who?", " good", False)
    assert RewardModel.from_pretrained(tmp_path / "out")(["Who?"], [" good"]) == pytest.approx([own], abs=1e-5)


def test_strings_get_a_chat_models_template_once_and_not_if_we_trained_it_on_strings(classifier_path, tmp_path):
    tokenizer = tiny.tokenizer(bos_token=None, extra_special_tokens=["<s>"], template="<s>" + tiny.TEMPLATE)
    encoder = RewardModel(tiny.classifier(), tokenizer).encoder
    rows = encoder.encode(["Who?", "<s>user: Who?</s>assistant:"], [" good"] * 2)
    assert tokenizer.batch_decode(rows) == ["<s>user: Who?</s>assistant: good</s>"] * 2
    RobustRewardTrainer(classifier_path, tiny.reward_args(tmp_path), train_dataset=tiny.pairs(4)).save_model()
    ours = RewardModel.from_pretrained(tmp_path)
    assert ours.tokenizer.batch_decode(ours.encoder.encode(["Who?"], [" good"])) == ["Who? good</s>"]
