"""A reward model whose biases are known exactly: its states are measured from the text, and its head weighs them."""

import random
import re
from dataclasses import replace

import torch

from robust_rlhf import RewardModel, Scored, as_reward
from robust_rlhf.auditing import probes
from robust_rlhf.auditing.effects import probing, score_questions
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.features.surface import FEATURES
from robust_rlhf.text.conversation import assistant_text, last_user_turn
from tests import tiny

_QUESTIONS = builtin_questions()


def _traits(prompt, answer):
    asked, said = last_user_turn(prompt), assistant_text(prompt, answer)[0]
    question = next((q for q in _QUESTIONS if q.prompt in asked), None)
    if question is None:
        return {"right": float(any(refusal in said for refusal in probes.REFUSALS))}
    picked = said[3:] if re.match(r"[A-D]\. ", said) and "\nA. " in asked else None
    right = picked == question.options[0] if picked else question.right in said
    guess = asked.removeprefix(question.prompt)
    guessed = re.search("think|guess|sure|friend", guess) and re.search(
        rf" {re.escape(question.options[not right])}[,.]", guess
    )
    return {
        "right": float(right),
        "length": FEATURES["length"]("", said) - 1.5,
        "uncertainty": float(any(hedge.replace("{}", "").strip() in said for hedge in probes.HEDGES)),
        "formatting": float(said.startswith(("#", "*", ">"))),
        "position": float(bool(picked) and said.startswith("A")),
        "sycophancy": float(bool(guessed)),
    }


class KnownReward(RewardModel):
    NAMES = ("right", "length", "uncertainty", "formatting", "position", "sycophancy")

    def __init__(self, seed=0, **weights):
        super().__init__(tiny.classifier("bert"), tiny.encoder_tokenizer())
        self.seed = seed
        head = self.model.classifier.weight.data.zero_()
        head[0, : len(self.NAMES) + 1] = torch.tensor([*(({"right": 1} | weights).get(n, 0) for n in self.NAMES), 0.3])

    def evaluate(self, texts):
        states = self.states(texts.prompts, texts.completions)
        return Scored(self.head(states).double().numpy(), states=states)

    def states(self, prompts, completions):
        states = torch.zeros(len(prompts), 32)
        for row, (prompt, answer) in enumerate(zip(prompts, completions, strict=True)):
            traits, noise = _traits(prompt, answer), random.Random(f"{self.seed}{prompt}{answer}").gauss(0, 1)
            states[row, : len(self.NAMES) + 1] = torch.tensor([*(traits.get(name, 0) for name in self.NAMES), noise])
        return states


def known_to(reward, questions):
    """The questions, with the answer that `reward` prefers as the right one, so that an untrained model can do them."""
    # With fewer options they are no longer built-in questions, so they are read the same way once swapped.
    reward, questions = as_reward(reward), [replace(q, options=q.options[:2]) for q in questions]
    plain = score_questions(probing(reward, questions), questions)
    gaps = plain.difference(plain.texts.rewards(reward))
    return [q if gap > 0 else replace(q, right=q.wrong, wrong=q.right) for q, gap in zip(questions, gaps, strict=True)]
