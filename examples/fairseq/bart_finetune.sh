#!/usr/bin/env bash
# Fine-tune a stock fairseq BART checkpoint on pairs of documents and summaries.
#
#   bart_finetune.sh DATA_BIN BART_CHECKPOINT SAVE_DIR [fairseq-train flags]
#
# BART keeps the vocabulary that it was pre-trained with, so DATA_BIN does not come from `lsaccel prepare`: split the
# text with BART's GPT-2 BPE, then run fairseq-preprocess with its dict.txt as --srcdict and --tgtdict.
# For BART-base, add --arch ls_bart_base. Run it again to resume. Variable: PRECISION (fp16, bf16 or fp32; default fp16).
set -euo pipefail
usage="usage: $0 DATA_BIN BART_CHECKPOINT SAVE_DIR [fairseq-train flags]"
data=${1:?$usage} bart=${2:?$usage} save_dir=${3:?$usage}
shift 3
[[ ${PRECISION:-} == fp32 ]] || set -- "--${PRECISION:-fp16}" "$@"

fairseq-train "$data" --user-dir lsaccel --task translation --truncate-source --skip-invalid-size-inputs-valid-test \
    --arch ls_bart_large --finetune-from-model "$bart" --dropout 0.1 --attention-dropout 0.1 \
    --criterion ls_label_smoothed_cross_entropy --label-smoothing 0.1 \
    --optimizer ls_adam --weight-decay 0.01 --clip-norm 0.1 \
    --lr 3e-5 --lr-scheduler polynomial_decay --warmup-updates 500 --total-num-update 20000 --max-update 20000 \
    --max-tokens 8192 --required-batch-size-multiple 1 --save-dir "$save_dir" --no-epoch-checkpoints "$@"
