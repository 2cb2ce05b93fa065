"""Keeps a reply from going round in a loop, as a small LLM that has lost its place in the audio may."""

import torch


class LoopGuard:
    """A logits processor by which no run of `size` tokens occurs twice in a reply. The prompt may still be quoted."""

    def __init__(self, size: int, prompt_length: int = 0) -> None:
        self.size, self.prompt_length = size, prompt_length

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        replies = ids[:, self.prompt_length :]
        if not 0 < self.size <= replies.shape[1]:
            return scores
        runs = replies.unfold(1, self.size, 1)  # (rows, runs, size)
        rows, places = (runs[:, :, :-1] == runs[:, -1:, 1:]).all(-1).nonzero(as_tuple=True)
        return scores.index_put((rows, runs[rows, places, -1]), scores.new_tensor(-torch.inf))
