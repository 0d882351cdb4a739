"""The engine's search against fairseq's own loop on stock's layers."""

import copy
import dataclasses
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fairseq.models.transformer_lm import TransformerLanguageModelConfig
from fairseq.search import BeamSearch, DiverseBeamSearch, Sampling
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment

from lsaccel.engine.decoding.workspace import Workspace
from lsaccel.errors import UserError
from lsaccel.fairseq_ext.generation.search import search, wrap_generate
from lsaccel.fairseq_ext.length_cap import CappedSampling, PerSentenceCap
from lsaccel.fairseq_ext.model.decoding import Decoding
from tests.fairseq_ext.models import (
    EOS,
    FUSED,
    PAD,
    PRE_NORM,
    SIZES,
    VOCABULARY,
    build,
    fused_copy,
    make_sample,
    make_task,
)
from tests.fairseq_ext.trainer_runs import STAND_IN_GRAPHS, script
from tests.support import stand_in_graphs
from tests.support.alterations import patch
from tests.support.backends import EmulatedBackend
from tests.support.distributions import p_value
from tests.support.fairseq_runs import load_checkpoint, train
from tests.support.stand_in_graphs import graph_device, stand_in_capturer  # noqa: F401

DICTIONARY = make_task().target_dictionary
STOCK_GENERATE = getattr(SequenceGenerator._generate, "__wrapped__", SequenceGenerator._generate)


@pytest.fixture(autouse=True)
def loops(monkeypatch):
    """Puts the plug-in's search in place, and lists the generators that fairseq's own loop has served."""
    served = []

    def noting(generator, *args, **kwargs):
        if (found := search(generator, *args, **kwargs)) is None:
            served.append(generator)
        return found

    monkeypatch.setattr("lsaccel.fairseq_ext.generation.search.search", noting)
    monkeypatch.setattr(SequenceGenerator, "_generate", wrap_generate(STOCK_GENERATE))
    return served


def model(arch="transformer", seed=0, device="cpu", **settings):
    """Its hypotheses end at many lengths, and often repeat themselves or hold the unknown token."""
    stock = build(arch, **settings).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        weight = stock.decoder.output_projection.weight
        weight.copy_(0.4 * torch.randn(weight.shape, generator=generator))
        weight[EOS : EOS + 2] *= 1.5
        # What all features have in common would make a few tokens win every step.
        sample = make_sample([5] * 8, [8] * 8)["net_input"]
        source = stock.encoder(sample["src_tokens"]) if hasattr(stock, "encoder") else None
        common = stock.decoder.extract_features(sample["prev_output_tokens"], source)[0].mean(dim=(0, 1))
        weight -= (weight @ common)[:, None] * common / common.dot(common)
        weight[EOS] += 1.5 * common / common.dot(common)
    return stock.to(device)


def assert_same(found, wanted, tolerance=2e-5):
    assert [len(own) for own in found] == [len(own) for own in wanted]
    for own, expected in zip(sum(found, []), sum(wanted, []), strict=True):
        assert list(own) == list(expected)
        for key, value in expected.items():
            # Both take a token's score as the difference of two running totals in fp32.
            rounding = 2**-22 * abs(float(value.sum())) if key == "positional_scores" else 0
            torch.testing.assert_close(own[key], value, atol=tolerance + rounding, rtol=tolerance)


def compare(stocks, loops, sample=None, given=None, kind=SequenceGenerator, fused=None, **options):
    sample = sample or make_sample(device=next(stocks[0].parameters()).device)
    generators = [
        kind(models, DICTIONARY, **{"beam_size": 3, "max_len_b": 12, **options})
        for models in (stocks, fused or [fused_copy(stock) for stock in stocks])
    ]
    wanted, found = (generator.generate(None, sample, **given or {}) for generator in generators)
    assert_same(found, wanted)
    assert generators[1] not in loops
    return found


def lengths(found):
    return [len(own["tokens"]) for own in sum(found, [])]


OPTIONS = [
    {"beam_size": 1},
    {"len_penalty": 0.4},
    {"normalize_scores": False},
    {"min_len": 6},
    {"max_len_a": 0.5, "min_len": 0, "max_len_b": 1},
    {"unk_penalty": -2.0},
    {"temperature": 3.0},
    {"no_repeat_ngram_size": 2, "min_len": 11},
    {"eos": 7},
    {"beam_size": 50, "max_len_b": 4},  # wider than the vocabulary
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option_acts_as_in_stock(options, loops, graph_device):  # noqa: F811
    stocks = [model(device=graph_device)]
    found = compare(stocks, loops, **options)
    others = dict(list(options.items())[1:])  # the first option must make a difference
    plain = SequenceGenerator(stocks, DICTIONARY, **{"beam_size": 3, "max_len_b": 12, **others}).generate(
        None, make_sample(device=graph_device)
    )
    assert others or len(set(lengths(plain))) > 2
    assert [float(own["score"]) for own in sum(found, [])] != [float(own["score"]) for own in sum(plain, [])]


def test_the_real_kernels_search_as_stock_does(loops, monkeypatch):
    backend = EmulatedBackend(both_orders=False)
    stand_in_graphs.install(monkeypatch.setattr, backend)
    compare([model(decoder_layers=1, encoder_layers=1)], loops, no_repeat_ngram_size=3, max_len_b=7)
    assert {"decode_self_attention", "best_tokens", "close_step"} <= {kernel.entry for kernel in backend.launched}


def test_prefixes_and_a_first_token(loops, graph_device):  # noqa: F811
    prefixes = torch.tensor([[5, 6, 7], [3, PAD, PAD], [9, EOS, PAD], [PAD, PAD, PAD]], device=graph_device)
    found = compare([model(device=graph_device)], loops, given={"prefix_tokens": prefixes, "bos_token": 8}, min_len=5)
    assert found[0][0]["tokens"][:3].tolist() == [5, 6, 7] and lengths(found[2:3]) == [2, 2, 2]


def test_an_ensemble_of_unlike_models_and_its_alignments(loops, graph_device):  # noqa: F811
    stocks = [model(device=graph_device), model(seed=1, device=graph_device, decoder_embed_dim=12, **PRE_NORM)]
    compare(stocks, loops, temperature=0.7)
    fused = [fused_copy(stock) for stock in stocks]
    generators = [SequenceGeneratorWithAlignment(m, DICTIONARY, beam_size=2, max_len_b=6) for m in (stocks, fused)]
    wanted, found = (
        generator.generate(None, make_sample((7, 3), (1, 1), device=graph_device)) for generator in generators
    )
    assert [own["alignment"] for own in sum(found, [])] == [own["alignment"] for own in sum(wanted, [])]
    assert generators[1] not in loops


@pytest.mark.parametrize("arch", ["bart_base", "transformer_lm"])
def test_bart_and_language_models(arch, loops, graph_device):  # noqa: F811
    sample = make_sample(left=(False, False), device=graph_device)
    prefixes = sample["net_input"]["src_tokens"][:, :1] % 30 + 4
    settings = dataclasses.asdict(TransformerLanguageModelConfig()) | SIZES if arch == "transformer_lm" else {}
    settings |= {
        "max_source_positions": 16,
        "max_target_positions": 9,
        "decoder_input_dim": 20,
        "decoder_output_dim": 20,
    }
    stock = model(arch, device=graph_device, **settings)
    compare([stock], loops, sample, {"prefix_tokens": prefixes})


def test_a_sentence_alone_is_as_in_a_batch_with_a_cap_for_each(loops, graph_device):  # noqa: F811
    stock, sample = model(device=graph_device), make_sample(device=graph_device)
    options = {"max_len_a": 1, "max_len_b": 2, "beam_size": 3, "min_len": 2}
    generator = SequenceGenerator([fused_copy(stock)], DICTIONARY, **options)
    generator.search = PerSentenceCap(DICTIONARY, 1, 2)
    for row, together in zip(sample["net_input"]["src_tokens"], generator.generate(None, sample), strict=True):
        alone = {"net_input": {"src_tokens": row[row != PAD][None], "src_lengths": None}}
        together = [own | {"attention": own["attention"][row != PAD]} for own in together]
        assert_same([together], SequenceGenerator([stock], DICTIONARY, **options).generate(None, alone))
    assert generator not in loops


def test_graphs_are_kept_shrink_with_the_batch_and_see_new_weights(loops, stand_in_capturer, monkeypatch):  # noqa: F811
    stock = model()
    fused, sample = fused_copy(stock), make_sample([3, 5, 2, 6] * 6, [1] * 24)
    compare([stock], loops, sample, fused=[fused], max_len_b=24)
    workspace, captures = Decoding.of(fused.decoder).search([fused.decoder])._workspace, stand_in_capturer.captures
    assert len(workspace._graphs) > 1
    with torch.no_grad():
        for each in (stock, fused):
            each.decoder.layers[0].self_attn.v_proj.weight.data.mul_(1.1)
    with torch.inference_mode():
        compare([stock], loops, sample, fused=[fused], max_len_b=24)
    assert stand_in_capturer.captures == captures


def test_memory_follows_the_lengths_and_not_the_cap(loops, graph_device):  # noqa: F811
    stock = model(device=graph_device, decoder_layers=1)
    sample, sizes = make_sample((4,), (1,), device=graph_device), []
    for options in ({"max_len_b": 30}, {"max_len_b": 1000}, {"max_len_b": 300, "min_len": 270}):
        fused = fused_copy(stock)
        compare([stock], loops, sample, fused=[fused], beam_size=2, **options)
        sizes.append(Decoding.of(fused.decoder).search([fused.decoder]).nbytes)
    assert sizes[0] == sizes[1] < sizes[2]


def test_ties_go_to_the_lower_id_and_nan_is_named(graph_device):  # noqa: F811
    fused, sample = fused_copy(model(device=graph_device)), make_sample(device=graph_device)
    generator = SequenceGenerator([fused], DICTIONARY, beam_size=2, min_len=2, max_len_b=2)
    fused.decoder.output_projection.weight.data.zero_()
    for own in generator.generate(None, sample):
        assert [each["tokens"].tolist() for each in own] == [[0, 0, EOS], [0, 3, EOS]]
        assert float(own[0]["score"]) == pytest.approx(-math.log(VOCABULARY))
    fused.decoder.output_projection.weight.data[5, 0] = math.nan
    with pytest.raises(UserError, match="NaN"):
        generator.generate(None, sample)


@pytest.mark.parametrize("cause", ["diverse beams", "hook", "probabilities", "patched search"])
def test_fairseqs_loop_serves_what_the_engine_would_bypass(cause, loops, stand_in_capturer, monkeypatch):  # noqa: F811
    stock, results = model(), []
    if cause == "patched search":
        patch(monkeypatch, BeamSearch, "step")
    for each in (copy.deepcopy(stock), fused_copy(stock)):
        if cause == "hook":
            each.decoder.output_projection.register_forward_hook(lambda module, inputs, logits: 2 * logits)
        if cause == "probabilities":
            each.get_normalized_probs = lambda output, **_: (2 * output[0]).log_softmax(dim=-1)
        strategy = DiverseBeamSearch(DICTIONARY, 2, 0.5) if cause == "diverse beams" else None
        torch.manual_seed(0)
        generator = SequenceGenerator([each], DICTIONARY, beam_size=2, max_len_b=6, search_strategy=strategy)
        results.append(generator.generate(None, make_sample()))
    assert_same(*results)
    assert len(loops) == 2


@pytest.mark.parametrize("limits", [{}, {"sampling_topk": 4}, {"sampling_topp": 0.6, "sampling_topk": 2}], ids=str)
def test_samples_have_stocks_distribution_and_scores(limits, loops):
    stock, sample, results = model(), make_sample([4, 6], [3, 3]), []
    options = {"beam_size": 25, "max_len_b": 2, "temperature": 1.3, "unk_penalty": 1.0}
    for each in (stock, fused_copy(stock)):
        torch.manual_seed(0)
        generator = SequenceGenerator([each], DICTIONARY, search_strategy=Sampling(DICTIONARY, **limits), **options)
        found = [pair for _ in range(12) for pair in enumerate(generator.generate(None, sample))]
        assert all(sorted(own, key=lambda drawn: -drawn["score"]) == own for _, own in found)
        results.append([((index, *drawn["tokens"].tolist()), drawn) for index, own in found for drawn in own])
    assert generator not in loops and len(results[0]) == len(results[1])
    assert p_value(*([key[: 3 if limits else 2] for key, _ in drawn] for drawn in results)) > 1e-3
    wanted, found = map(dict, results)
    for key in wanted.keys() & found.keys():
        assert_same([[found[key]]], [[wanted[key]]])


def test_each_sentences_samples_end_at_its_own_cap(loops):
    stock, sample, longest = model(), make_sample([2, 6], [3, 3]), []
    for each in (stock, fused_copy(stock)):
        torch.manual_seed(0)
        search = CappedSampling(DICTIONARY, 1, 2, 20)
        generator = SequenceGenerator(
            [each], DICTIONARY, beam_size=20, max_len_a=1, max_len_b=2, search_strategy=search
        )
        generator.should_set_src_lengths = True
        longest.append([max(lengths([own])) for own in generator.generate(None, sample)])
    assert longest[0] == longest[1] and sorted(longest[0]) == [5, 9] and generator not in loops


def test_a_copy_such_as_the_ema_searches_with_its_own_weights(loops, graph_device):  # noqa: F811
    stocks = [model(seed=seed, device=graph_device) for seed in range(2)]
    fused = fused_copy(stocks[0])
    compare(stocks[:1], loops, fused=[fused])
    average = copy.deepcopy(fused)
    average.load_state_dict(fused_copy(stocks[1]).state_dict())
    compare(stocks[1:], loops, fused=[average])
    compare(stocks[:1], loops, fused=[fused])


@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bit_hypotheses_have_the_scores_that_fp32_gives_them(autocast, graph_device):  # noqa: F811
    stock = model(device=graph_device, encoder_embed_dim=128, decoder_embed_dim=128, decoder_layers=1)
    fused, sample = fused_copy(stock), make_sample(device=graph_device)
    generator = SequenceGenerator([fused if autocast else fused.half()], DICTIONARY, beam_size=2, max_len_b=6)
    with torch.autocast(graph_device.type, torch.float16, enabled=autocast):
        found = generator.generate(None, sample)
    for source, (best, _) in zip(sample["net_input"]["src_tokens"], found, strict=True):
        logits, _ = stock(source[None], None, best["tokens"].roll(1)[None])
        wanted = logits[0].log_softmax(dim=1).gather(1, best["tokens"][:, None])[:, 0]
        torch.testing.assert_close(best["positional_scores"], wanted, atol=0.03, rtol=0)


def test_bleu_in_validation_is_stocks_and_leaves_training_as_it_was(corpus, tmp_path):
    flags = ("--max-update", 9, "--lr", 0.01, "--dropout", 0.1, *FUSED)
    bleu = ("--eval-bleu", "--eval-bleu-args", '{"beam": 2, "max_len_b": 5}', "--eval-bleu-print-samples")
    unpatch = """
        from fairseq.sequence_generator import SequenceGenerator
        from lsaccel.fairseq_ext import activate
        activate()
        SequenceGenerator._generate = SequenceGenerator._generate.__wrapped__
        TranslationTask._inference_with_bleu = TranslationTask._inference_with_bleu.__wrapped__
    """
    counting = """
        @around(TranslationTask, "valid_step")
        def valid_step(inner, *args):
            loss, size, log = inner(*args)
            note("bleu", [value for key, value in log.items() if "bleu" in key])
            return loss, size, log
    """
    found = train(corpus, tmp_path / "ours", *flags, *bleu, prelude=script(STAND_IN_GRAPHS, counting))
    wanted = train(corpus, tmp_path / "stock", *flags, *bleu, prelude=script(STAND_IN_GRAPHS, counting, unpatch))
    train(corpus, tmp_path / "none", *flags, prelude=script(STAND_IN_GRAPHS))
    counts = [re.findall("NOTE bleu .*", run.output) for run in (found, wanted)]
    assert counts[0] == counts[1] and len(set(counts[0])) > 1 and len(found.records("valid")) == 2
    samples = [re.findall("example .*", run.output) for run in (found, wanted)]
    assert samples[0] == samples[1] != []
    weights = [load_checkpoint(tmp_path / name / "checkpoint_last.pt")["model"] for name in ("ours", "none")]
    assert all(torch.equal(weights[0][name], value) for name, value in weights[1].items() if "_float_" not in name)


def test_speech_to_text(loops):
    sizes = {"input_feat_per_channel": 4, "input_channels": 1, "conv_channels": 8, "max_source_positions": 99}
    stock = build("s2t_transformer", max_target_positions=99, **sizes).eval()
    sample = {"net_input": {"src_tokens": torch.randn(3, 21, 4), "src_lengths": torch.tensor([21, 13, 5])}}
    compare([stock], loops, sample, max_len_b=4)


def test_memory_that_is_in_the_way_is_given_up_when_training_goes_on(loops, monkeypatch):
    stock = model()
    fused, held = fused_copy(stock), []
    for in_the_way in (False, True, False):
        monkeypatch.setattr(Workspace, "is_in_the_way", lambda self, answer=in_the_way: answer)
        compare([stock], loops, fused=[fused], max_len_b=3)
        fused.train()
        held.append(Decoding.of(fused.decoder).search([fused.decoder]).nbytes)
    assert held[0] == held[2] > held[1] == 0


def test_a_model_that_is_changed_between_searches_is_described_again(loops, graph_device):  # noqa: F811
    stock = model(device=graph_device)
    fused = fused_copy(stock)

    def move(decoder):
        decoder.layers[0].fc1.weight.data = 2 * decoder.layers[0].fc1.weight.data

    for change in (lambda decoder: None, lambda decoder: setattr(decoder, "embed_scale", 2.0), move):
        change(stock.decoder)
        change(fused.decoder)
        compare([stock], loops, fused=[fused], max_len_b=4)


def test_threads_may_share_a_model():
    generator = SequenceGenerator([fused_copy(model())], DICTIONARY, beam_size=2, max_len_b=6)
    samples = [make_sample(seed=seed) for seed in range(4)]
    wanted = [generator.generate(None, sample) for sample in samples]
    with ThreadPoolExecutor(4) as threads:
        for found, expected in zip(threads.map(generator.generate, [None] * 4, samples), wanted, strict=True):
            assert_same(found, expected)
