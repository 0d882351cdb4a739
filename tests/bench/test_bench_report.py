"""Tables and pages, from made-up results."""

from pathlib import Path

import pytest

from lsaccel.bench.quality.recipes import USUAL
from lsaccel.bench.report import results as files
from lsaccel.bench.report.tables import TABLES, fill_page, lines_of, render
from lsaccel.bench.suite import suite, time_to_bleu
from lsaccel.bench.training.corpus import Corpus
from lsaccel.errors import UserError
from tests.bench.test_bench_command import bench, cells_of

DOCS = Path(__file__).parents[2] / "docs"


def results_of(**sections):
    results = files.new_results("", {"device": "A card", "gpus": 1, "versions": {"torch": "2"}})
    return results | {name: [{"status": "ok", "run": 0, **row} for row in rows] for name, rows in sections.items()}


def hf_row(task, system, ms, **more):
    key = {"task": task, "model": "opus-mt", "precision": "bf16", "sentences": 16, "corpus": "", "system": system}
    return key | {"ms_per_update": ms, "words_per_second": 1000 / ms, **more}


def test_a_page_gets_its_marked_tables_and_keeps_the_rest(tmp_path):
    rows = [hf_row(task, *each) for task in ("adamw", "lora", "fsdp") for each in (("stock", 30), ("lsaccel", 4))]
    rows[3]["warnings"] = ["the loss is left to stock"]
    files.save(results_of(hf=rows), tmp_path / "results.json")
    page = tmp_path / "page.md"
    page.write_text("µ\n<!-- bench hf task=adamw,lora -->\nold\n<!-- end -->\nmid\n<!-- bench gla -->\n<!-- end -->\n")
    bench("report", tmp_path / "results.json", "--fill", page)
    text = page.read_text()
    assert cells_of(text, "AdamW") == [["AdamW", "30.0", "4.0", "7.5×"]]
    assert cells_of(text, "LoRA on q and v")[0][2] == "4.0 (partly stock)"
    assert "old" not in text and "FSDP" not in text and text.startswith("µ\n")
    assert text.endswith("<!-- end -->\nmid\n<!-- bench gla -->\nNot measured.\n<!-- end -->\n")
    assert fill_page(text, results_of(hf=rows)) == text


@pytest.mark.parametrize("marker", ["speed", "hf colour=red"])
def test_an_unknown_table_is_refused(marker):
    with pytest.raises(UserError, match="no table"):
        fill_page(f"<!-- bench {marker} -->\n<!-- end -->\n", results_of())


def test_time_to_bleu_is_the_updates_at_each_systems_pace(tmp_path):
    def row(system, seed, update_ms, *bleu):
        curve = [{"updates": 1000 * place, "bleu": score} for place, score in enumerate(bleu, 1)]
        return {"corpus": "c", "recipe": USUAL, "system": system, "seed": seed, "update_ms": update_ms, "curve": curve}

    results = results_of(quality=[row("lsaccel", 1, 4, 20, 37), row("lsaccel", 2, 5, 22, 38), row("stock", 1, 50)])
    files.save(results, tmp_path / "results.json")
    printed = bench("report", tmp_path / "results.json", "--plot", tmp_path / "bleu.svg")
    assert cells_of(printed, "c") == [["c", USUAL, "2", "2,000", "37.5 (37.0–38.0)", "9.0", "100", "8.9"]]
    assert "at stock" in (tmp_path / "bleu.svg").read_text()


def test_a_file_without_the_later_sections_and_fields_opens(tmp_path):
    row = {"model": "6e6d", "precision": "fp16", "update_freq": 1, "vocabulary": 9, "world_size": 1, "corpus": ""}
    results = results_of(train=[row | {"max_tokens": 512, "system": "stock", "words_per_second": 5832.4}])
    files.save({name: results[name] for name in ("format", "runs", "train", "kernels", "neurst")}, tmp_path / "a.json")
    assert cells_of(render(files.load(tmp_path / "a.json")), "5,832")


def test_the_suite_has_a_cell_for_every_table_of_the_docs_and_no_other():
    tasks = suite(Corpus((Path(), Path()), 32768, ""), Path(), gpu=True) + time_to_bleu(Path("multi30k"))
    figures = dict.fromkeys(("words_per_second", "ms_per_update", "seconds", "ms", "update_ms"), 1.0)
    figures |= {"curve": [{"updates": 1, "bleu": 1}], "forward": {"lsaccel_us": 1, "eager_us": 1, "compiled_us": None}}
    sections = {name: [task.key | figures for task in tasks if task.section == name] for name in files.KEYS}
    results = results_of(**sections)
    page = fill_page((DOCS / "performance.md").read_text(), results)
    assert "Not measured" not in page
    models = [line.key["model"] for line in lines_of(results, TABLES["hf"]) if line.key["task"] != "fsdp"]
    assert sum(page.count(f"| {model} ") for model in set(models)) == len(models)


def test_the_docs_show_the_results_file():
    page = (DOCS / "performance.md").read_text()
    assert fill_page(page, files.load(DOCS / "results" / "h200.json")) == page
