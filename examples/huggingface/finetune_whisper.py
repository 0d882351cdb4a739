"""Fine-tune Whisper, and print its word error rate (WER) before and after.

    python examples/huggingface/finetune_whisper.py FOLDER --language de

FOLDER holds audio files (WAV, FLAC, MP3 or Ogg) of up to 30 s, and metadata.csv or metadata.tsv with the columns
file_name and transcription. A tenth of the clips is held out for the WER. Without FOLDER, espeak-ng speaks some
sentences. Other flags go to Seq2SeqTrainingArguments, such as --num_train_epochs 5.
"""

import argparse
import csv
import itertools
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jiwer
import numpy as np
import soundfile
import soxr
import torch
import transformers

from lsaccel import hf_ext
from lsaccel.errors import UserError

LONGEST_SECONDS = 30
UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")  # for these, the rate is that of characters


class Clip(NamedTuple):
    path: Path
    text: str


def parse_arguments() -> tuple[argparse.Namespace, transformers.Seq2SeqTrainingArguments]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--language", help="of the speech, as a code such as de; needed with FOLDER")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--stock", action="store_true", help="use transformers' own Seq2SeqTrainer")
    args, others = parser.parse_known_args()

    on_gpu = torch.cuda.is_available()
    bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    training = transformers.HfArgumentParser(transformers.Seq2SeqTrainingArguments)
    training.add_argument("folder", type=Path, nargs="?")  # here, since only this parser knows which flags take a value
    training.set_defaults(
        output_dir="finetuned-whisper",
        num_train_epochs=3 if on_gpu else 1,
        learning_rate=3e-5,
        per_device_train_batch_size=16 if on_gpu else 2,
        per_device_eval_batch_size=16 if on_gpu else 2,
        bf16=bf16,
        fp16=on_gpu and not bf16,
        dataloader_num_workers=4 if on_gpu else 0,  # they read the audio and make its features
        dataloader_pin_memory=on_gpu,
        remove_unused_columns=False,
        predict_with_generate=True,
        generation_max_length=225,
        logging_steps=25,
        save_strategy="no",
    )
    settings, rest = training.parse_args_into_dataclasses(others)
    args.folder = rest.folder
    if args.folder is not None and args.language is None:
        parser.error("say which language is spoken in FOLDER, as in --language de")
    return args, settings


def read_clips(folder: Path) -> list[Clip]:
    """Checks every file now, so that none stops the training later."""
    table = next((path for path in (folder / "metadata.csv", folder / "metadata.tsv") if path.is_file()), None)
    if table is None:
        raise UserError(f"{folder} has no metadata.csv or metadata.tsv, with the columns file_name and transcription")
    clips = []
    with table.open(encoding="utf-8-sig", newline="") as file:
        tabs = table.suffix == ".tsv"
        rows = (
            csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if tabs else csv.DictReader(file, strict=True)
        )
        if not {"file_name", "transcription"} <= set(rows.fieldnames or ()):
            raise UserError(f"the first line of {table} must name the columns file_name and transcription")
        for row in rows:
            if None in row or None in row.values():
                raise UserError(f"line {rows.line_num} of {table} has too few or too many columns; quote any commas")
            clips.append(Clip(folder / row["file_name"], row["transcription"].strip()))
            if not clips[-1].path.is_file():
                raise UserError(f"line {rows.line_num} of {table} names {clips[-1].path}, which does not exist")
            if soundfile.info(clips[-1].path).duration > LONGEST_SECONDS:
                raise UserError(f"{clips[-1].path} is longer than {LONGEST_SECONDS} s; split it and its transcription")
    if len(clips) < 2:
        raise UserError(f"{table} must list at least two clips, one to train on and one to score")
    return clips


def synthesise_clips(folder: Path) -> list[Clip]:
    if shutil.which("espeak-ng") is None:
        raise UserError("give a FOLDER of your own speech, or install espeak-ng, as with apt-get install espeak-ng")
    clips = []
    for words in itertools.product(
        ("Der Bäcker", "Die Ärztin", "Ein Kind"),
        ("sucht", "kauft", "malt"),
        ("einen Schlüssel", "frische Brötchen", "das Fahrrad"),
        ("am Bahnhof.", "im Frühling."),
    ):
        clips.append(clip := Clip(folder / f"{len(clips)}.wav", " ".join(words)))
        subprocess.run(["espeak-ng", "-v", "de", "-w", clip.path], input=clip.text.encode(), check=True)
    return clips


class Collator(NamedTuple):
    processor: transformers.WhisperProcessor

    def labels(self, text: str) -> list[int]:
        return self.processor.tokenizer(text).input_ids[1:]  # the model puts the start token back

    def __call__(self, clips: list[Clip]) -> dict[str, torch.Tensor]:
        extractor, waves = self.processor.feature_extractor, []
        for clip in clips:
            channels, rate = soundfile.read(clip.path, dtype="float32", always_2d=True)
            waves.append(soxr.resample(channels.mean(axis=1), rate, extractor.sampling_rate))
        batch = extractor(waves, sampling_rate=extractor.sampling_rate, return_attention_mask=True, return_tensors="pt")
        labels = [torch.tensor(self.labels(clip.text)) for clip in clips]
        return {**batch, "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)}


def finetune(args: argparse.Namespace, training: transformers.Seq2SeqTrainingArguments, clips: list[Clip]) -> None:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(args.model, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(args.model)
    language, config, collator = args.language or "de", model.generation_config, Collator(processor)
    known = getattr(config, "lang_to_id", None)
    if f"<|{language}|>" not in (known or ["<|en|>"]):
        raise UserError(f"{args.model} does not know the language {language}; give a code such as en, de or zh")
    if known:
        processor.tokenizer.set_prefix_tokens(language=language, task="transcribe")
        config.language, config.task = language, "transcribe"
    for clip in clips:
        if len(collator.labels(clip.text)) > model.config.max_target_positions:
            raise UserError(f"the transcription of {clip.path} has more tokens than the model takes; split the clip")

    random.Random(0).shuffle(clips)
    held_out = max(len(clips) // 10, 1)
    test_clips, train_clips = clips[:held_out], clips[held_out:]
    trainer_class = transformers.Seq2SeqTrainer if args.stock else hf_ext.Seq2SeqTrainer
    trainer = trainer_class(model, training, collator, train_clips, processing_class=processor)
    name, error_rate = ("CER", jiwer.cer) if language in UNSPACED else ("WER", jiwer.wer)

    def score() -> str:
        ids = trainer.predict(test_clips).predictions
        heard = processor.batch_decode(np.where(ids < 0, config.pad_token_id, ids), skip_special_tokens=True)
        plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces()])
        return f"{name} = {error_rate(plain([clip.text for clip in test_clips]), plain(heard)):.1%}"

    before = score()
    seconds = trainer.train().metrics["train_runtime"]
    after = score()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Before: {before}\nAfter:  {after}, on {held_out} of {len(clips)} clips")
        print(f"Training took {seconds:.1f} s. The model is in {training.output_dir}.")


def main() -> None:
    args, training = parse_arguments()
    if args.folder is not None:
        finetune(args, training, read_clips(args.folder))
        return
    if args.language not in (None, "de"):
        raise UserError("--language needs a FOLDER of speech in that language; the built-in sentences are German")
    with tempfile.TemporaryDirectory() as folder:
        finetune(args, training, synthesise_clips(Path(folder)))
    print("That speech was synthetic, so this shows only that fine-tuning works. Give a FOLDER of your own.")


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError, UnicodeDecodeError, csv.Error, soundfile.SoundFileError) as error:
        sys.exit(f"error: {error}")
