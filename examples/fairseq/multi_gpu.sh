#!/usr/bin/env bash
# Train Transformer-big under torchrun, on several GPUs of one machine or of many.
#
#   multi_gpu.sh DATA_BIN SAVE_DIR [fairseq-train flags]
#
# DATA_BIN comes from `lsaccel prepare`. The names below are stock fairseq's: --user-dir lsaccel is the only change.
# Variables: GPUS (on each machine; default all) and PRECISION (fp16, bf16 or fp32; default fp16). For many machines,
# run it on each with NODES, NODE_RANK (from 0), and the first machine's MASTER_ADDR and MASTER_PORT.
set -euo pipefail
usage="usage: $0 DATA_BIN SAVE_DIR [fairseq-train flags]"
data=${1:?$usage} save_dir=${2:?$usage}
shift 2
[[ ${PRECISION:-} == fp32 ]] || set -- "--${PRECISION:-fp16}" "$@"

torchrun --nproc-per-node "${GPUS:-gpu}" --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
    --no-python fairseq-train "$data" --user-dir lsaccel \
    --arch transformer_wmt_en_de_big_t2t --share-all-embeddings \
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 \
    --optimizer adam --adam-betas '(0.9,0.98)' \
    --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000 --max-tokens 4096 --max-update 300000 \
    --save-dir "$save_dir" --keep-last-epochs 5 "$@"
