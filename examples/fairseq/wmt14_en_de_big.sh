#!/usr/bin/env bash
# WMT14 English to German with Transformer-big, from raw text to BLEU, on all of this machine's GPUs.
#
#   wmt14_en_de_big.sh CORPUS WORKDIR [fairseq-train flags]
#
# CORPUS holds {train,valid,test}.{en,de}, plain or compressed: usually the WMT14 training data, newstest2013 and
# newstest2014. The schedule suits about 32,000 tokens an update, which is eight GPUs: on one, add --update-freq 8.
# Run it again to resume. Variables: PRECISION (fp16, bf16 or fp32; default fp16) and VOCAB_SIZE (default 32768).
set -euo pipefail
usage="usage: $0 CORPUS WORKDIR [fairseq-train flags]"
corpus=${1:?$usage} work=${2:?$usage}
shift 2
[[ ${PRECISION:-} == fp32 ]] || set -- "--${PRECISION:-fp16}" "$@"

if [[ ! -d $work/data-bin ]]; then
    # Crawled text has thousands of stray characters, which do not deserve a piece each.
    lsaccel prepare --source-lang en --target-lang de --trainpref "$corpus/train" --validpref "$corpus/valid" \
        --testpref "$corpus/test" --vocab-size "${VOCAB_SIZE:-32768}" --character-coverage 0.99999 \
        --destdir "$work/data-bin"
fi

fairseq-train "$work/data-bin" --user-dir lsaccel \
    --arch ls_transformer_wmt_en_de_big_t2t --share-all-embeddings --dropout 0.3 \
    --criterion ls_label_smoothed_cross_entropy --label-smoothing 0.1 \
    --optimizer ls_adam --adam-betas '(0.9,0.98)' \
    --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000 --max-tokens 4096 --max-update 300000 \
    --save-dir "$work/checkpoints" --keep-last-epochs 5 "$@"

sources=("$corpus"/test.en*) references=("$corpus"/test.de*)
lsaccel translate "$work/checkpoints/checkpoint_best.pt" "${sources[0]}" --beam 4 --lenpen 0.6 \
    --reference "${references[0]}" --output "$work/translations.de"
