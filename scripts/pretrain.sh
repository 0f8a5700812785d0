#!/usr/bin/env bash
# Goes from raw text to an evaluated, exported long-context model, on one GPU.
#
#     scripts/pretrain.sh TEXT FOLDER [key=value ...]
#
# TEXT is a file, a folder, a glob or a hub name, and the keys are those of `tnl train`. The same command continues after
# a kill. VOCABULARY sets the tokenizer's size, LENGTHS the lengths to test retrieval at, and CONTEXT the ranges of the
# gain from context.
set -euo pipefail

if (($# < 2)); then
    echo "usage: $0 TEXT FOLDER [key=value ...]" >&2
    exit 2
fi
text=$1
out=$2
shift 2
held_out="['${out//\'/\'\'}/corpus']" # A list item is quoted, in case the folder's name has a comma.
lengths=${LENGTHS:-[4096,32768,94208]}

[[ -d $out/tokenizer ]] || tnl tokenizer source="$text" size="${VOCABULARY:-32768}" out="$out/tokenizer"
tnl prepare source="$text" tokenizer="$out/tokenizer" validation_fraction=0.01 out="$out/corpus"

tnl train experiment=long_context_125m data.sources.text.path="$out/corpus" run.dir="$out/run" "$@"
if [[ ! -e $out/run/finished ]]; then
    echo "Training has stopped early. Run the same command to continue." >&2
    exit 1
fi
tnl compare "$out/run" out="$out/curves"

tnl export run="$out/run" out="$out/model" overwrite=true
tnl generate model="$out/model" prompt="${PROMPT:-The}" max_new_tokens=200 temperature=0.8 seed=0 | tee "$out/sample.txt"
tnl eval model="$out/model" data="$held_out" limit=1000 haystack="$out/corpus" needle="$lengths" \
    unseen_needle="$lengths" out="$out/scores" overwrite=true
tnl eval model="$out/model" data="$held_out" context="${CONTEXT:-[2K-4K,8K-32K]}" limit=100000 out="$out/context" \
    overwrite=true || echo "The gain from context is not measured, for the reason above." >&2
echo "The model is in $out/model, and its scores are in $out/scores."
