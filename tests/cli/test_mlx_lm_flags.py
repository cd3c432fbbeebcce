"""Lines that were written for mlx-lm's own commands."""

import json

import pytest


@pytest.mark.parametrize(
    ("line", "precision", "said"),
    [
        ("--hf-path {} -q --q-bits 3 --q-group-size 32 --dtype float16", (3, 32, "affine"), ""),
        ("--model {} --quantize --q-mode nvfp4", (4, 16, "nvfp4"), ""),
        ("--hf-path {} -q --q-mode mxfp8 --q-bits 8 --q-group-size 32", (8, 32, "mxfp8"), ""),
        ("--hf-path {} -q --quant-predicate mixed_4_6", None, "--target-bits 4.9"),
        ("-m {} --bits 6 --embed-bits 4 --n-grid 10", (6, 64, "affine"), "--n-grid has no meaning"),
        (
            "-m {} --max-seq-length 65 --data-path a/b --learning-rate 1e-6 --grad-checkpoint",
            (4, 64, "affine"),
            "--learning-rate has no meaning",
        ),
        ("-m {} --bits 3 --bits 5", (5, 64, "affine"), "the last holds"),
    ],
)
def test_a_line_runs_with_only_its_command_changed(distq, llama, line, precision, said):
    status, out, err = distq("quantize", *line.format(llama).split(), "--dry-run", "--json")
    assert (status, said in err) == (0, True), err
    layer = json.loads(out)["layers"]["model.layers.0.mlp.up_proj"]
    assert precision in (None, tuple(layer.values()))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-d", "mlx_lm.convert"),
        ("--targets-only", "no meaning"),
        ("--q-mode mxfp4 --q-bits 3", "always has"),
    ],
)
def test_a_flag_that_asks_for_something_else_is_refused(distq, llama, flags, said):
    status, _, err = distq("quantize", "-m", llama, *flags.split())
    assert (status, said in err) == (2, True)
