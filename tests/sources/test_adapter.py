import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers

from distq.checkpoint.provenance import read_provenance
from distq.errors import DistqError
from distq.settings import QuantizeSettings
from distq.sources.locating import locate, locate_source
from tests import stock, tiny
from tests.sources.saving import arrays_of, assert_same, opened, release

QUERY = "model.layers.0.self_attn.q_proj"
PEFT = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}


def noise(*shape, seed=0):
    return mx.array(0.1 * np.random.default_rng([seed, *shape]).normal(size=shape))


def save(folder, name, arrays, config):
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / name), arrays)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def peft(folder, arrays=None, **config):
    arrays = arrays or {
        f"{QUERY}.lora_A.weight": noise(4, 128),
        f"{QUERY}.lora_B.weight": noise(128, 4),
    }
    arrays = {f"base_model.model.{name}": array for name, array in arrays.items()}
    return save(folder, "adapter_model.safetensors", arrays, PEFT | config)


def merged(model, adapter):
    return opened(locate_source(QuantizeSettings(model=str(model), adapter_path=str(adapter))))


@pytest.mark.parametrize(
    ("model_type", "kind", "keys"),
    [
        ("llama", "lora", ["self_attn.q_proj", "mlp.up_proj", "model.embed_tokens"]),
        ("llama", "dora", ["self_attn.q_proj", "mlp.down_proj"]),
        ("mixtral", "lora", ["block_sparse_moe.switch_mlp.up_proj"]),
    ],
)
def test_mlx_lm_adapters_merge_as_mlx_lm_fuses_them(make_model, tmp_path, model_type, kind, keys):
    source = make_model(model_type, dtype="float32")
    model, _ = load(str(source))
    model.freeze()
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, 1, parameters, use_dora=kind == "dora")
    arrays = {k: a + noise(*a.shape) for k, a in tree_flatten(model.trainable_parameters())}
    config = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters}
    adapter = save(tmp_path, "adapters.safetensors", arrays, config)

    model, _ = load(str(source), adapter_path=str(adapter))
    fused = [(path, m.fuse()) for path, m in model.named_modules() if hasattr(m, "fuse")]
    assert len(fused) == len(keys)
    model.update_modules(tree_unflatten(fused))
    assert_same(merged(source, adapter), dict(tree_flatten(model.parameters())), 1e-5)


@pytest.mark.parametrize(
    ("config", "scale"),
    [({}, 2), ({"use_rslora": True}, 4), ({"alpha_pattern": {"q_proj": 2}}, 0.5)],
)
def test_peft_adapters_merge_at_their_scale(make_model, tmp_path, config, scale):
    source = make_model(dtype="float32")
    expected = arrays_of(source)
    expected[f"{QUERY}.weight"] += scale * noise(128, 4) @ noise(4, 128)
    assert_same(merged(source, peft(tmp_path, **config)), expected, 1e-5)


def test_peft_adapters_of_transposed_layers_tables_and_whole_modules(make_model, tmp_path):
    source = make_model("gpt2", dtype="float32")
    expected = arrays_of(source)
    old = {k.removeprefix("model."): a.T if ".c_" in k else a for k, a in expected.items()}
    source = release(source, tmp_path / "m", {"model.safetensors": old})
    arrays = {
        "transformer.h.0.attn.c_proj.lora_A.weight": noise(4, 128),
        "transformer.h.0.attn.c_proj.lora_B.weight": noise(128, 4),
        "transformer.wpe.lora_embedding_A": noise(4, 128, seed=1),
        "transformer.wpe.lora_embedding_B": noise(128, 4, seed=1),
        "transformer.ln_f.weight": noise(128),
    }
    expected["model.h.0.attn.c_proj.weight"] += 2 * noise(128, 4) @ noise(4, 128)
    expected["model.wpe.weight"] += 2 * (noise(128, 4, seed=1) @ noise(4, 128, seed=1)).T
    expected["model.ln_f.weight"] = noise(128)
    assert_same(merged(source, peft(tmp_path / "a", arrays)), expected, 1e-5)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda a: (a / "adapter_model.bin").touch(), "never loaded"),
        (lambda a: (peft(a) / "adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda a: peft(a, lora_alpha=None), "gives the adapter's scale"),
        (lambda a: peft(a, peft_type="IA3"), "not a plain LoRA"),
        (lambda a: peft(a, init_lora_weights="pissa"), "not a plain LoRA"),
        (lambda a: peft(a, init_lora_weights="lora_ga"), "not a plain LoRA"),
        (lambda a: peft(a, use_qalora=True), "not a plain LoRA"),
        (lambda a: peft(a, {f"{QUERY}.lora_A.weight": noise(4, 128)}), "no counterpart"),
        (lambda a: peft(a, {"score.weight": noise(2, 128)}), "no counterpart"),
        (lambda a: peft(a, {f"{QUERY}.lora_{s}.weight": noise(4, 4) for s in "AB"}), "not fit"),
    ],
)
def test_an_adapter_that_cannot_be_merged_whole_is_refused(llama, tmp_path, make, said):
    make(tmp_path)
    with pytest.raises(DistqError, match=said):
        merged(llama, tmp_path)


def test_the_adapter_is_part_of_the_job_and_of_its_record(
    distq, quantize, llama, make_model, text_file, tmp_path
):
    adapter = peft(tmp_path / "tuned")
    flags = ["--preset", "nearest", "--bits", 8, "--adapter-path", adapter]
    out, _ = quantize(llama, *flags)
    expected = merged(llama, adapter)
    assert_same(stock.weights(out), expected, 0.02)
    assert str(tmp_path).encode() not in b"".join(tiny.contents(out).values())

    record = read_provenance(out)
    assert_same(opened(record.with_adapter(locate(record.source))), expected)
    other = record.with_adapter(locate(str(make_model(dtype="float32"))))
    assert other.adapter is None and "without the adapter" in other.remarks[0]

    peft(adapter, lora_alpha=16)
    with pytest.raises(DistqError, match="has changed"):
        record.with_adapter(locate(record.source))
    status, _, err = distq(*tiny.job(llama, out, text_file), *flags)
    assert (status, "--overwrite" in err) == (1, True)


TABLE, A, B = "model.embed_tokens", noise(4, 384), noise(128, 4)
WHOLE, OTHER, CHANGE = noise(384, 128), noise(384, 128, seed=1), 2 * (B @ A).T
OF_TABLE = {f"{TABLE}.lora_embedding_A": A, f"{TABLE}.lora_embedding_B": B}
OF_HEAD = {"lm_head.lora_A.weight": B.T, "lm_head.lora_B.weight": A.T}


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({f"{TABLE}.weight": WHOLE}, lambda base: (WHOLE, base)),
        ({"lm_head.weight": WHOLE}, lambda base: (base, WHOLE)),
        ({f"{TABLE}.weight": WHOLE, "lm_head.weight": OTHER}, lambda _: (WHOLE, OTHER)),
        ({f"{TABLE}.weight": WHOLE, "lm_head.weight": WHOLE}, lambda _: (WHOLE, None)),
        (OF_TABLE, lambda base: (base + CHANGE, base)),
        (OF_HEAD | {"lm_head.base_layer.weight": WHOLE}, lambda _: (WHOLE, WHOLE + CHANGE)),
        (OF_TABLE | OF_HEAD, lambda base: (base + CHANGE, None)),
    ],
)
def test_a_tied_table_is_changed_as_peft_runs_it(quantize, make_model, tmp_path, arrays, expected):
    """expected: the embeddings, and the head unless it stays tied."""
    source = make_model(dtype="float32", tie_word_embeddings=True)
    adapter = peft(tmp_path / "adapter", arrays)
    out, _ = quantize(source, "--preset", "nearest", "--bits", 8, "--adapter-path", adapter)
    table, head = expected(arrays_of(source)[f"{TABLE}.weight"])
    wanted = {f"{TABLE}.weight": table} | ({} if head is None else {"lm_head.weight": head})
    found = {n: a for n, a in stock.weights(out).items() if "embed" in n or "lm_head" in n}
    assert_same(found, wanted, 0.01)


def test_a_type_that_mlx_lm_always_ties_refuses_an_adapter_that_unties_it(make_model, tmp_path):
    with pytest.raises(DistqError, match="ensure_weight_tying"):
        merged(make_model("gemma", tie_word_embeddings=True), peft(tmp_path, OF_TABLE))


def test_an_adapter_in_the_models_own_folder_is_applied_once(llama, tmp_path):
    adapter = peft(tmp_path / "adapter")
    source = peft(shutil.copytree(llama, tmp_path / "source"))
    assert_same(opened(locate(str(source))), merged(llama, adapter))
    assert_same(merged(source, source), merged(llama, adapter))
    with pytest.raises(DistqError, match="an adapter of its own"):
        merged(source, peft(adapter, lora_alpha=1))


def one_by_one(arrays):
    """Mixtral's own layout."""
    found = {name: array for name, array in arrays.items() if "switch_mlp" not in name}
    for name in arrays.keys() - found.keys():
        number = 1 + ["gate_proj", "down_proj", "up_proj"].index(name.split(".")[-2])
        path = name.partition("switch_mlp")[0]
        found |= {f"{path}experts.{e}.w{number}.weight": a for e, a in enumerate(arrays[name])}
    return found


def fused(arrays, transposed):
    found = {name: array for name, array in arrays.items() if "switch_mlp" not in name}
    for path in {name.partition("switch_mlp")[0] for name in arrays.keys() - found.keys()}:
        gate, up, down = (
            arrays[f"{path}switch_mlp.{n}_proj.weight"] for n in ("gate", "up", "down")
        )
        stacks = {"gate_up_proj": mx.concatenate([gate, up], 1), "down_proj": down}
        found |= {
            f"{path}experts.{n}": a.swapaxes(1, 2) if transposed else a for n, a in stacks.items()
        }
    return found


@pytest.mark.parametrize("base", ["one by one", "fused", "fused and transposed"])
@pytest.mark.parametrize("saved", ["fused", "fused and transposed", "one by one"])
def test_an_adapter_on_experts_fits_them_however_either_is_stored(
    make_model, tmp_path, base, saved
):
    """Gate and up together are square, and the router goes by another name than in the files."""
    source = make_model("mixtral", dtype="float32", intermediate_size=64, num_hidden_layers=1)
    expected, theirs, ours = (
        arrays_of(source),
        "model.layers.0.mlp",
        "model.layers.0.block_sparse_moe",
    )
    stored = one_by_one(expected) if base == "one by one" else fused(expected, "transposed" in base)
    source = release(source, tmp_path / "source", {"model.safetensors": stored})
    arrays = {
        f"{theirs}.gate.lora_A.weight": noise(4, 128),
        f"{theirs}.gate.lora_B.weight": noise(4, 4),
    }
    expected[f"{ours}.gate.weight"] += 2 * noise(4, 4) @ noise(4, 128)
    for path, layers, inputs in (
        ("experts.base_layer", ["gate", "up"], 128),
        ("experts", ["down"], 64),
    ):
        a, b = noise(4, 4, inputs), noise(4, 128, 4, seed=inputs)
        for layer, rows in zip(layers, mx.split(b, len(layers), 1), strict=True):
            expected[f"{ours}.switch_mlp.{layer}_proj.weight"] += 2 * rows @ a
            for expert in range(4) if saved == "one by one" else ():
                own = f"{theirs}.experts.{expert}.{layer}_proj"
                arrays |= {f"{own}.lora_A.weight": a[expert], f"{own}.lora_B.weight": rows[expert]}
        a, b = (b.swapaxes(1, 2), a.swapaxes(1, 2)) if "transposed" in saved else (a, b)
        if saved != "one by one":
            arrays[f"{theirs}.{path}.lora_A.weight"] = a.flatten(0, 1)
            arrays[f"{theirs}.{path}.lora_B.weight"] = b.transpose(1, 2, 0).flatten(1)
    assert_same(merged(source, peft(tmp_path / "adapter", arrays)), expected, 1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_lengthen_the_tables_and_trained_ones_replace_their_rows(
    make_model, quantize, tmp_path, tied
):
    source, longer = make_model(dtype="float32", tie_word_embeddings=tied), noise(392, 128)
    table = "model.embed_tokens.token_adapter"
    arrays = {
        f"{table}.base_layer.weight": longer,
        f"{table}.trainable_tokens_delta": noise(2, 128),
    }
    arrays |= {} if tied else {"lm_head.weight": noise(392, 128, seed=1)}
    adapter = peft(tmp_path / "adapter", arrays, trainable_token_indices=[390, 5])
    longer[mx.array([390, 5])] = noise(2, 128)
    assert mx.array_equal(merged(source, adapter)["model.embed_tokens.weight"], longer)
    out, _ = quantize(source, "--adapter-path", adapter, "--preset", "nearest")
    assert load(str(out))[0](mx.array([[391]])).shape == (1, 1, 392)


def test_an_adapter_that_was_trained_on_an_mlx_checkpoint_takes_that_as_its_base(
    llama, quantize, tmp_path
):
    base, _ = quantize(llama, "--preset", "nearest", name="base")
    arrays = {f"{QUERY}.lora_a": noise(128, 4), f"{QUERY}.lora_b": noise(4, 128)}
    config = {"lora_parameters": {"scale": 3.0}}
    adapter = save(tmp_path / "adapter", "adapters.safetensors", arrays, config)
    expected = stock.weights(base)
    expected[f"{QUERY}.weight"] += 3 * (noise(128, 4) @ noise(4, 128)).T
    assert_same(merged(base, adapter), expected, 2**-7)
