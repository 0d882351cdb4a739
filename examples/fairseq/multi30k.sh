#!/usr/bin/env bash
# Multi30K, English to German, from raw text to BLEU, with the recipe that `lsaccel train` chooses.
#
#   multi30k.sh CORPUS WORKDIR [fairseq-train flags]
#
# CORPUS holds {train,valid,test}.{en,de}, plain or compressed. Run it again to resume.
# Variable: VOCAB_SIZE (default 8000).
set -euo pipefail
usage="usage: $0 CORPUS WORKDIR [fairseq-train flags]"
corpus=${1:?$usage} work=${2:?$usage}
shift 2

if [[ ! -d $work/data-bin ]]; then
    lsaccel prepare --source-lang en --target-lang de --trainpref "$corpus/train" --validpref "$corpus/valid" \
        --testpref "$corpus/test" --vocab-size "${VOCAB_SIZE:-8000}" --destdir "$work/data-bin"
fi

lsaccel train "$work/data-bin" --save-dir "$work/checkpoints" "$@"

sources=("$corpus"/test.en*) references=("$corpus"/test.de*)
lsaccel translate "$work/checkpoints/checkpoint_last.pt" "${sources[0]}" \
    --reference "${references[0]}" --output "$work/translations.de"
