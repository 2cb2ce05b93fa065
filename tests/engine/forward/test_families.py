"""Every LLM family against the logits and the replies of its own transformers class."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests import published_models, runs, tiny_models
from tests.answering import continued
from tests.engine.loaded_models import IDS, config_of, loaded
from tests.published_models import MULTIMODAL, own_llm
from tests.recordings import noise
from ultravox import UltravoxModel, UltravoxProcessor, plan
from ultravox.data.tokenization import AUDIO_ID, LOSS, TokenSequence
from ultravox.engine.forward.packing import pack, shared_prefixes


def folders(family):
    """What we load, and the text model that transformers loads."""
    if family in MULTIMODAL:
        return published_models.multimodal(family), tiny_models.llm(MULTIMODAL[family][0])
    return tiny_models.llm(family), tiny_models.llm(family)


def packed_logits(runner, rows, heard=None):
    llm = runner.model.language_model
    sequences = [TokenSequence(np.append(row, 0), np.int8([0] + [LOSS] * len(row))) for row in rows]
    return runner.head(llm)(runner.read(llm, pack(sequences, shared_prefixes(list(rows))), heard))


@pytest.mark.parametrize("family", [*tiny_models.LLM_OPTIONS, *MULTIMODAL])
def test_both_forwards_and_both_ways_to_generate_give_the_llms_own_results(family):
    ours, theirs = folders(family)
    own, runner = own_llm(theirs), loaded(ours)
    wanted, mask = own(IDS).logits, torch.ones_like(IDS)
    written = own.generate(IDS, attention_mask=mask, max_new_tokens=6)
    with runner.stock_attention(runner.model.language_model):
        torch.testing.assert_close(runner.model(IDS).logits, wanted, atol=1e-4, rtol=1e-4)
        assert torch.equal(runner.model.generate(IDS, attention_mask=mask, max_new_tokens=6), written)
    assert runner.packs_tokens == (family != "gpt_neox")
    if runner.packs_tokens:
        torch.testing.assert_close(packed_logits(runner, IDS.numpy()), wanted.flatten(0, 1), atol=1e-4, rtol=1e-4)
    replies = continued(runner, IDS.tolist(), 6)
    assert replies == [row[: len(reply)].tolist() for row, reply in zip(written[:, 14:], replies, strict=True)]
    assert all(len(reply) == 6 or reply[-1] == 2 for reply in replies)


@pytest.mark.parametrize("family", ["gemma3n", "gemma4"])
def test_audio_takes_the_per_layer_embedding_of_padding_whatever_its_placeholder_is(family):
    ours, theirs = folders(family)
    own, runner = own_llm(theirs), loaded(ours)
    model, inputs = runner.model, UltravoxProcessor.from_config(config_of(ours))("go <|audio|> up", [noise(8000)])
    start, count = inputs["audio_token_start_idx"].item(), inputs["audio_token_len"].item()
    ids, places = inputs["input_ids"].clone(), slice(start, start + count)
    assert ids[0, places].all()
    ids[0, places] = 0
    with runner.stock_attention(model.language_model), torch.no_grad():
        model.audio_tower.set_attn_implementation("sdpa")
        (heard,) = model.project(model.encode([inputs["audio_values"][0]]))
        embeddings = own.get_input_embeddings()(ids)
        embeddings[0, places] = heard
        wanted = own(inputs_embeds=embeddings, per_layer_inputs=own.model.get_per_layer_inputs(ids)).logits
        torch.testing.assert_close(model(**inputs).logits, wanted, atol=1e-4, rtol=1e-4)
        first = model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]
        torch.testing.assert_close(first, wanted[:, -1], atol=1e-4, rtol=1e-4)
    ids[0, places] = AUDIO_ID
    torch.testing.assert_close(packed_logits(runner, ids.numpy(), heard), wanted[0], atol=1e-4, rtol=1e-4)


def whole_model(kind, tied):
    text = transformers.AutoConfig.from_pretrained(tiny_models.llm("gemma4_text" if kind == "gemma4" else "mistral"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
    text.pad_token_id = 0
    if kind == "gemma4":
        vision |= {"num_key_value_heads": 2, "position_embedding_size": 4}
    keys = {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}
    return transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(kind, **keys)).eval()


@pytest.mark.parametrize(("kind", "tied"), [("mistral3", False), ("mistral3", True), ("gemma4", True)])
def test_a_multimodal_model_that_transformers_saved_gives_its_logits_without_its_towers(kind, tied, tmp_path):
    (whole := whole_model(kind, tied)).save_pretrained(tmp_path)
    model = UltravoxModel(config_of(str(tmp_path)))
    torch.testing.assert_close(model(IDS + 20).logits, whole(IDS + 20).logits, atol=1e-4, rtol=1e-4)
    assert not [name for name, _ in model.named_parameters() if "vision" in name]


def test_a_checkpoint_that_names_the_whole_multimodal_model_still_loads(tmp_path):
    (whole := whole_model("gemma4", True)).save_pretrained(tmp_path / "llm")
    UltravoxModel(config_of(str(tmp_path / "llm"))).save_pretrained(tmp_path / "run")
    tuned = {f"language_model.{name}": w.data.mul_(1.5) for name, w in whole.named_parameters() if "q_proj" in name}
    assert any("vision_tower" in name for name in tuned)
    save_file(runs.weights(tmp_path / "run") | tuned, tmp_path / "run/model.safetensors")
    torch.testing.assert_close(
        UltravoxModel.from_pretrained(tmp_path / "run")(IDS).logits, whole(IDS).logits, atol=1e-4, rtol=1e-4
    )


def test_gemma_4_with_experts_and_without_per_layer_embeddings_is_packed(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}
    large = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_bidirectional_attention": "vision"}
    folder = tiny_models.save_llm(tmp_path, "gemma4_text", **experts, **large)
    wanted = own_llm(folder)(IDS).logits.flatten(0, 1)
    torch.testing.assert_close(packed_logits(loaded(folder), IDS.numpy()), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma3n", "gemma4"])
def test_a_run_is_planned_and_says_that_shared_keys_are_not_compiled(family, rows, tmp_path, log, capsys):
    keys = {"text_model": folders(family)[0], "max_steps": 1, "torch_compile": True}
    plan.main(runs.flags(tmp_path, rows, **keys))
    assert "GB" in capsys.readouterr().out
    assert len(runs.figures(runs.train(tmp_path, rows, **keys))) == 1
    assert "not compiled: this LLM's layers share their keys" in log.text
