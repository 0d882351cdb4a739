#!/usr/bin/env bash
# Multi30K, English to German, from raw text to BLEU, with NeurST.
#
#   multi30k.sh CORPUS WORKDIR [training flags of neurst-run]
#
# CORPUS holds {train,valid,test}.{en,de}, plain or gzipped. Run it again to train further.
# Variables: HPARAMS_SET (default transformer_256_3e_3d_4h_dp0.2), PRECISION (fp16 or fp32; default fp16),
# VOCAB_SIZE (default 8000), and STOCK=1 to run stock NeurST.
set -euo pipefail
usage="usage: $0 CORPUS WORKDIR [training flags of neurst-run]"
corpus=${1:?$usage} work=${2:?$usage}
shift 2
[[ $(realpath -m -- "$work") != *,* ]] || { echo "NeurST cannot use a folder with a comma in its path" >&2 && exit 2; }

case ${PRECISION:-fp16} in
    fp16) neurst=(lsaccel neurst --dtype float16) ;;
    fp32) neurst=(lsaccel neurst --dtype float32) ;;
    *) echo "PRECISION must be fp16 or fp32" >&2 && exit 2 ;;
esac
[[ ${STOCK:-0} == 0 ]] || neurst+=(--stock)

if [[ ! -d $work/vocabulary ]]; then
    lsaccel prepare --source-lang en --target-lang de --trainpref "$corpus/train" --validpref "$corpus/valid" \
        --testpref "$corpus/test" --vocab-size "${VOCAB_SIZE:-8000}" --destdir "$work/vocabulary"
fi
mkdir -p "$work/text"
for name in {train,valid,test}.{en,de}; do  # NeurST reads only plain text
    files=("$corpus/$name"*)
    gzip -cdf "${files[0]}" >"$work/text/$name"
done

# The model folder records these paths, so they are absolute.
python3 - "$work" <<'PYTHON'
import json, pathlib, sys

work = pathlib.Path(sys.argv[1]).resolve()
def text(split):
    return {"src_file": f"{work}/text/{split}.en", "trg_file": f"{work}/text/{split}.de"}
task = {}
for side, language in (("src", "en"), ("trg", "de")):
    task[f"{side}_data_pipeline.class"] = "TextDataPipeline"
    task[f"{side}_data_pipeline.params"] = {
        "language": language,
        "vocab_path": f"{work}/vocabulary/dict.{language}.txt",
        "subtokenizer": "spm",
        "subtokenizer_codes": f"{work}/vocabulary/sentencepiece.model",
    }
validation = {"validator.params": {"eval_dataset.params": text("valid")}}
common = {"model_dir": f"{work}/model"}
train = {**common, "task.params": task, "dataset.params": text("train"), "entry.params": validation}
test = {**common, "dataset.class": "ParallelTextDataset", "dataset.params": text("test"),
        "output_file": f"{work}/translations.de", "save_metric": f"{work}/scores.json"}
for name, paths in (("train", train), ("test", test)):
    (work / f"{name}_paths.json").write_text(json.dumps(paths, indent=2, ensure_ascii=False), "utf-8")
PYTHON

"${neurst[@]}" --config_paths "$(dirname "$0")/multi30k.yml" "$work/train_paths.json" \
    --hparams_set "${HPARAMS_SET:-transformer_256_3e_3d_4h_dp0.2}" "$@"
"${neurst[@]}" --config_paths "$work/test_paths.json" --entry predict --batch_size 128 --metric bleu \
    --search_method beam_search --beam_size 4 --maximum_decode_length 80 --extra_decode_length 20
cat "$work/scores.json" && echo
