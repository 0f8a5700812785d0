"""Implements `tnl export`, which saves a checkpoint as a HuggingFace model."""

from ..common.imports import without_garbage_collection
from ..common.paths import output_folder, user_path
from ..training.huggingface.options import ExportOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    run = user_path(options.run, "run")
    out = output_folder(options.out, "out").absolute()  # the export may replace the working folder
    with without_garbage_collection():
        from ..training.huggingface.export import export, push

    facts = export(
        run,
        out,
        step=options.step,
        dtype=options.dtype,
        shard_size=options.shard_size,
        max_length=options.max_length,
        overwrite=options.overwrite,
        format=options.format,
    )
    what = f"the mean of the steps {facts['averaged']}" if "averaged" in facts else f"step {facts['step']:,}"
    rows = " in the closest of several test rows" if "active_parameters" in facts else ""
    print(
        f"Exported {what} to {options.out}: {facts['parameters']:,} parameters in {facts['dtype']}. "
        f"The reloaded logits differ by at most {facts['logit_difference']:.1g}{rows}."
    )
    if options.push_to:
        print(f"Pushed to {push(out, options.push_to, options.private, options.overwrite)}")
