#!/usr/bin/env bash
# multi30k.sh with the usual Adam recipe, on one GPU. The comparisons with stock fairseq use this one.
#
#   multi30k_adam.sh CORPUS WORKDIR [fairseq-train flags]
#
# Variables: PRECISION (fp16, bf16 or fp32; default fp16) and VOCAB_SIZE (default 8000).
set -euo pipefail
usage="usage: $0 CORPUS WORKDIR [fairseq-train flags]"
corpus=${1:?$usage} work=${2:?$usage}
shift 2

case ${PRECISION:-fp16} in
    fp16) set -- --fp16 --fp16-init-scale 4 "$@" ;;
    bf16) set -- --bf16 "$@" ;;
    fp32) ;;
    *) echo "PRECISION must be fp16, bf16 or fp32" >&2 && exit 2 ;;
esac

"$(dirname "$0")/multi30k.sh" "$corpus" "$work" --distributed-world-size 1 \
    --arch ls_transformer_iwslt_de_en --share-all-embeddings --encoder-normalize-before --decoder-normalize-before \
    --dropout 0.3 --criterion ls_label_smoothed_cross_entropy --label-smoothing 0.1 \
    --optimizer ls_adam --adam-betas '(0.9,0.98)' --weight-decay 1e-4 \
    --lr 1e-3 --lr-scheduler inverse_sqrt --warmup-updates 1000 --max-tokens 4096 --max-update 3000 \
    --no-epoch-checkpoints --save-interval 10 --validate-interval 10 "$@"
