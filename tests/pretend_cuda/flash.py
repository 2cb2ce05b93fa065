"""CUDA's variable-length attention kernel, with its checks and with those that it leaves to its caller."""

import itertools

import torch

from tests.pretend_cuda.ledger import note_kernel
from tests.pretend_cuda.library import keeps_only_shapes, uncounted


def _segments(query, key, value, query_bounds, key_bounds, most_queries, most_keys):
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and len(query_bounds) == len(key_bounds) > 1
    assert all(one.is_cuda and one.stride(-1) == 1 for one in (query, key, value, query_bounds, key_bounds))
    assert query.shape[2] <= 256 and query.shape[2] % 8 == query.shape[1] % key.shape[1] == 0
    assert key.shape == value.shape
    if keeps_only_shapes():
        return []
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key)), "tokens outside all segments stay unwritten"
    assert query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys
    slices = (itertools.starmap(slice, itertools.pairwise(one.tolist())) for one in (query_bounds, key_bounds))
    return list(zip(*slices, strict=True))


def _on_host(tensor, heads):
    return tensor.cpu().float().repeat_interleave(heads // tensor.shape[1], 1)


def _scores(query, key, causal, scale, window_size_left=None, window_size_right=None):
    ahead = torch.arange(len(key)) - torch.arange(len(query))[:, None] - (len(key) - len(query))  # the ends line up
    left, right = (
        len(key) if size in (None, -1) else size for size in (window_size_left, 0 if causal else window_size_right)
    )
    return (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill((ahead > right) | (ahead < -left), -torch.inf)


def _operations(query, key, bounds, causal):
    """As if the segments were alike. A causal query sees its prefix, and half of its own segment."""
    return 4 * query.numel() * (len(key) - causal * len(query) / 2) / (len(bounds) - 1)


def forward(query, key, value, query_bounds, key_bounds, most_queries, most_keys, dropout, causal, debug, **options):
    note_kernel("flash", 2 * (query.nbytes + key.nbytes), _operations(query, key, key_bounds, causal))
    with uncounted():
        heads = query.shape[1]
        output, sums = torch.empty_like(query), query.new_empty(heads, len(query), dtype=torch.float32)
        for own, seen in _segments(query, key, value, query_bounds, key_bounds, most_queries, most_keys):
            scores = _scores(_on_host(query[own], heads), _on_host(key[seen], heads), causal, **options)
            sums[:, own] = scores.logsumexp(2)
            output[own] = torch.einsum("hqk,khd->qhd", scores.softmax(2), _on_host(value[seen], heads))
        random_state = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        return output, sums, *random_state, query.new_empty(0)


def backward(upstream, query, key, value, output, sums, *layout, **options):
    *bounds, _dropout, causal, _state, _unused = layout
    note_kernel("flash", 4 * (query.nbytes + key.nbytes), 2.5 * _operations(query, key, bounds[1], causal))
    assert upstream.dtype == query.dtype and upstream.shape == query.shape and sums.shape == query.shape[1::-1]
    with uncounted():
        gradients, heads = [torch.empty_like(one) for one in (query, key, value)], query.shape[1]
        for own, seen in _segments(query, key, value, *bounds):
            given = query[own], key[seen], value[seen], upstream[own], output[own]
            queries, keys, values, above, outputs = (_on_host(one, heads) for one in given)
            chances = (_scores(queries, keys, causal, **options) - sums[:, own, None].cpu()).exp()
            of_chances = torch.einsum("qhd,khd->hqk", above, values) - (above * outputs).sum(2).T[..., None]
            of_scores = chances * of_chances * options["scale"]
            gradients[0][own] = torch.einsum("hqk,khd->qhd", of_scores, keys)
            for gradient, factors in zip(gradients[1:], ((of_scores, queries), (chances, above)), strict=True):
                gradient[seen] = torch.einsum("hqk,qhd->khd", *factors).unflatten(1, (key.shape[1], -1)).sum(2)
        return tuple(gradients)
