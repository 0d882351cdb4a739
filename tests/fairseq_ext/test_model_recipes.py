"""Less common recipes through fairseq-train, against stock."""

import shutil

import numpy as np

from tests.fairseq_ext.models import compare_training, said

# Stock's scalar quantisation moves its observers to a GPU, whatever the run's device.
STAY_ON_CPU = "import torch; torch.nn.Module.cuda = torch.Tensor.cuda = lambda self: self"


def test_speech_to_text_trains_on_fused_layers(corpus, tmp_path):
    shutil.copy(corpus / "dict.tgt.txt", tmp_path / "dict.txt")
    (tmp_path / "config.yaml").write_text("vocab_filename: dict.txt\ninput_feat_per_channel: 8\n")
    rows, rng = ["id\taudio\tn_frames\ttgt_text"], np.random.default_rng(0)
    for index, frames in enumerate(range(9, 45, 3)):
        np.save(tmp_path / f"{index}.npy", rng.standard_normal((frames, 8), dtype=np.float32))
        words = " ".join(f"t{word}" for word in range(1 + index % 5))
        rows.append(f"{index}\t{tmp_path}/{index}.npy\t{frames}\t{words}")
    for split in ("train", "valid"):
        (tmp_path / f"{split}.tsv").write_text("\n".join(rows) + "\n")
    flags = ("--task", "speech_to_text", "--conv-channels", 16)
    log = said(compare_training(tmp_path, tmp_path, *flags, arch="s2t_transformer"))
    assert "model: fused (4 of 4 layers)" in log and "without CUDA graphs" not in log


def test_scalar_quantisation_noise_keeps_stocks_layers(corpus, tmp_path):
    run = compare_training(corpus, tmp_path, "--quant-noise-scalar", 0.5, prelude=STAY_ON_CPU)
    assert "IntLinear stands in for Linear" in said(run)
