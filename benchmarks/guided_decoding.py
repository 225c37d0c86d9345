"""Time the cached search against a plain uncached decoder and against `generate`, with two 135M models.

    python benchmarks/guided_decoding.py

The reward model is the policy's backbone under a seeded random head: speed does not depend on what it has learned.
The plain decoder is slow, so it does only the first `--plain_prompts` prompts. Run it on an idle machine.
"""

import argparse
import time

import torch
from transformers import AutoModelForSequenceClassification

from robust_rlhf import RewardModel
from robust_rlhf.augment.decoding import Guidance, GuidedDecoder, answer_frame
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.scoring.batching import pad
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def plain(decoder, prompt):
    """Reads the whole text again at each step: once for the policy, and as a batch of k for the reward."""
    policy, reward, guidance = decoder.policy, decoder.reward, decoder.guidance
    asked, framed, answer = policy.prompt_ids(prompt), answer_frame(reward, prompt)[0], []
    for _ in range(guidance.max_new_tokens):
        logs = policy.model(torch.tensor([asked + answer]), logits_to_keep=1).logits[0, -1].log_softmax(0)
        logs[decoder.stops] = -torch.inf
        top = logs.topk(guidance.top_k)
        rewards = reward.model(torch.tensor([[*framed, *answer, token] for token in top.indices.tolist()])).logits[:, 0]
        answer.append(top.indices[(rewards + guidance.alpha * top.values).argmax()].item())
    return answer


def timed(work):
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--plain_prompts", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(0)
    policy = LanguageModel(*load_policy(MODEL, dtype=torch.float32))
    classifier = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype=torch.float32).eval()
    # No answer may end early, so that all three do the same work.
    length = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    decoder = GuidedDecoder(policy, RewardModel(classifier, policy.tokenizer), Guidance(alpha=0.5, **length))
    prompts = [question.prompt for question in builtin_questions()[: args.batch]]
    inputs = pad([policy.prompt_ids(prompt) for prompt in prompts], 0, policy.model.device, side="left")

    ours, stock = [], []
    for _ in range(2):
        found, seconds = timed(lambda: decoder.search(prompts, "high"))
        ours.append(seconds)
        stock.append(timed(lambda: policy.model.generate(**inputs, do_sample=False, **length))[1])
    slow, slow_seconds = timed(lambda: [plain(decoder, prompt) for prompt in prompts[: args.plain_prompts]])
    speeds = {
        "cached": args.batch * args.tokens / min(ours),
        "generate": args.batch * args.tokens / min(stock),
        "plain": args.plain_prompts * args.tokens / slow_seconds,
    }
    print(f"Tokens a second on {torch.get_num_threads()} threads:", {name: round(x, 2) for name, x in speeds.items()})
    print("Same tokens as the plain decoder:", slow == [sample.answer_ids for sample in found[: args.plain_prompts]])
    print(f"{speeds['cached'] / speeds['plain']:.1f} times the plain decoder's speed")
    print(f"{speeds['generate'] / speeds['cached']:.2f} times as long as generate")


if __name__ == "__main__":
    main()
