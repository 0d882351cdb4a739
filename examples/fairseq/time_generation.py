"""Times beam search with a randomly initialised Transformer-big, on stock's layers and on lsaccel's. Needs a GPU."""

import argparse
import copy
import time
import types
from typing import Any

import torch
from fairseq.data import Dictionary, data_utils
from fairseq.models.transformer import TransformerModel
from fairseq.models.transformer.transformer_legacy import transformer_wmt_en_de_big_t2t
from fairseq.sequence_generator import SequenceGenerator

from lsaccel.fairseq_ext.model.convert import fuse_model

VOCABULARY, TOKENS_OUT, BEAM = 32768, 30, 5


def make_batch(sentences: int, dictionary: Dictionary) -> dict[str, Any]:
    lengths = [30] * (sentences - sentences // 2) + [25] * (sentences // 2)
    rows = [torch.randint(dictionary.nspecial, VOCABULARY, (length,)) for length in lengths]
    tokens = data_utils.collate_tokens(rows, dictionary.pad(), left_pad=True)
    return {"net_input": {"src_tokens": tokens.cuda(), "src_lengths": torch.tensor(lengths).cuda()}}


def best_milliseconds(model: Any, dictionary: Dictionary, batch: dict[str, Any]) -> float:
    generator = SequenceGenerator([model], dictionary, beam_size=BEAM, max_len_b=TOKENS_OUT, min_len=TOKENS_OUT)
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        generator.generate(None, batch)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would make stock pay for each new shape
    dictionary = Dictionary()
    while len(dictionary) < VOCABULARY:
        dictionary.add_symbol(str(len(dictionary)))
    args = argparse.Namespace(share_all_embeddings=True)
    transformer_wmt_en_de_big_t2t(args)
    task = types.SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    model = TransformerModel.build_model(args, task).cuda().eval()
    for dtype in (torch.float16, torch.float32):
        stock = copy.deepcopy(model).to(dtype)
        fused = fuse_model(copy.deepcopy(stock))
        for sentences in (1, 32, 400):
            batch = make_batch(sentences, dictionary)
            before, after = (best_milliseconds(each, dictionary, batch) for each in (stock, fused))
            print(f"{dtype}, {sentences} sentences: stock {before:.0f} ms, lsaccel {after:.0f} ms")


if __name__ == "__main__":
    main()
