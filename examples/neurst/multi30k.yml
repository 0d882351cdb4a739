# A stock NeurST configuration: nothing here names lsaccel. multi30k.sh adds the paths.
entry.class: trainer
entry.params:
  train_steps: 3000
  summary_steps: 100
  save_checkpoint_steps: 200
  criterion.class: label_smoothed_cross_entropy
  criterion.params: {label_smoothing: 0.1}
  lr_schedule.params: {warmup_steps: 400, initial_factor: 0.5}
  validator.class: CriterionValidator
  validator.params:
    eval_steps: 200
    eval_batch_size: 128
    eval_criterion.class: label_smoothed_cross_entropy
    eval_dataset.class: ParallelTextDataset

dataset.class: ParallelTextDataset

task.class: translation
task.params:
  batch_by_tokens: true
  batch_size: 4096
  max_src_len: 64
  max_trg_len: 64
  shuffle_buffer: 30000
  cache_dataset: true

model.params:
  modality.share_source_target_embedding: true
