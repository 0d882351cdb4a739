"""Fine-tune a pretrained translation model, and print its BLEU on the test set before and after.

    python examples/huggingface/finetune.py CORPUS -s en -t de

CORPUS is a folder with train.en, train.de, test.en and test.de, or any other form that `lsaccel prepare` reads.
Other flags go to Seq2SeqTrainingArguments, such as --num_train_epochs 3. --stock runs transformers' own trainer.
--lora trains an adapter on every linear layer instead of the whole model, and needs peft.
"""

import argparse
import itertools
import sys
from pathlib import Path

import langcodes
import numpy as np
import torch
import transformers

from lsaccel import hf_ext
from lsaccel.errors import UserError
from lsaccel.scoring import Scorer
from lsaccel.text.parallel import ParallelText

LONGEST = 128  # tokens of a sentence


def parse_arguments() -> tuple[argparse.Namespace, transformers.Seq2SeqTrainingArguments]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("-s", "--source-lang", default="en", help="(default: en)")
    parser.add_argument("-t", "--target-lang", default="de", help="(default: de)")
    parser.add_argument("--model", default="google-t5/t5-small", help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--test-lines", type=int, metavar="N", help="score only the first N sentences")
    parser.add_argument("--lora", type=int, nargs="?", const=16, metavar="RANK", help="(default rank: 16)")
    parser.add_argument("--stock", action="store_true", help="use transformers' own Seq2SeqTrainer")
    args, others = parser.parse_known_args()
    if args.lora is not None and args.lora < 1:
        parser.error("--lora takes a rank of 1 or more")

    on_gpu = torch.cuda.is_available()
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    training = transformers.HfArgumentParser(transformers.Seq2SeqTrainingArguments)
    training.set_defaults(
        output_dir="finetuned",
        num_train_epochs=1,
        learning_rate=1e-3 if args.lora else 3e-4,
        per_device_train_batch_size=128,
        per_device_eval_batch_size=128,
        bf16=has_bf16,
        fp16=on_gpu and not has_bf16,
        dataloader_pin_memory=on_gpu,
        predict_with_generate=True,
        generation_num_beams=4,
        generation_max_length=LONGEST,
        logging_steps=50,
        save_strategy="no",
    )
    return args, training.parse_args_into_dataclasses(others)[0]


def with_lora(model: transformers.PreTrainedModel, rank: int) -> torch.nn.Module:
    try:
        import peft
    except ImportError:
        raise UserError("--lora needs peft; run `pip install peft`") from None
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM", r=rank, lora_alpha=2 * rank, lora_dropout=0.05, target_modules="all-linear"
    )
    return peft.get_peft_model(model, config)


def main() -> None:
    args, training = parse_arguments()
    languages = (args.source_lang, args.target_lang)
    train_pairs = list(ParallelText.find(args.corpus / "train", *languages))
    test_pairs = list(itertools.islice(ParallelText.find(args.corpus / "test", *languages), args.test_lines))
    scorer = Scorer(args.target_lang)

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prefix = ""
    if model.config.model_type in ("t5", "mt5"):  # told its task in words
        prefix = "translate {} to {}: ".format(*(langcodes.get(code).language_name() for code in languages))
    elif model.config.model_type in ("m2m_100", "mbart"):  # told by tokens, so -s and -t must be the model's codes
        tokenizer.src_lang, tokenizer.tgt_lang = languages
        model.generation_config.forced_bos_token_id = tokenizer(text_target="").input_ids[0]
    if args.lora:
        transformers.set_seed(training.seed)  # an adapter starts from random numbers
        model = with_lora(model, args.lora)

    def encode(pairs: list[tuple[str, str]]) -> list[dict[str, list[int]]]:
        sources, targets = [prefix + source for source, _ in pairs], [target for _, target in pairs]
        encoded = tokenizer(sources, text_target=targets, truncation=True, max_length=LONGEST)
        return [
            {"input_ids": ids, "labels": labels} for ids, labels in zip(encoded.input_ids, encoded.labels, strict=True)
        ]

    trainer_class = transformers.Seq2SeqTrainer if args.stock else hf_ext.Seq2SeqTrainer
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    trainer = trainer_class(model, training, collator, encode(train_pairs), processing_class=tokenizer)

    def score() -> str:
        ids = trainer.predict(encode(test_pairs)).predictions
        translations = tokenizer.batch_decode(np.where(ids < 0, tokenizer.pad_token_id, ids), skip_special_tokens=True)
        return scorer.report(translations, [target for _, target in test_pairs]).splitlines()[-1]

    before = score()
    seconds = trainer.train().metrics["train_runtime"]
    after = score()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Before: {before}\nAfter:  {after}")
        print(f"Training took {seconds:.1f} s. The {'adapter' if args.lora else 'model'} is in {training.output_dir}.")


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
