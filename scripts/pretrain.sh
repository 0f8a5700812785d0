#!/usr/bin/env bash
# Goes from raw text to an evaluated, exported long-context model, on one GPU.
#
#     scripts/pretrain.sh TEXT FOLDER [key=value ...]
#
# TEXT is a file, a folder, a glob or a hub name, and the keys are those of `tnl train`. The same command continues after
# a kill. VOCABULARY sets the tokenizer's size, LENGTHS the lengths to test retrieval at, CONTEXT the ranges of the gain
# from context, and PROMPT the start of the sample.
set -euo pipefail

if (($# < 2)); then
    echo "usage: $0 TEXT FOLDER [key=value ...]" >&2
    exit 2
fi
text=$1
out=$2
shift 2
reading=() limits=() training=()
for word; do
    case ${word#data.} in
    text_column=* | subset=* | split=*) reading+=("${word#data.}") ;;
    max_tokens=* | validation_fraction=*) limits+=("${word#data.}") ;;
    *) training+=("$word") ;;
    esac
done
held_out="['${out//\'/\'\'}/corpus']" # A list item is quoted, in case the folder's name has a comma.
lengths=${LENGTHS:-[4096,32768,94208]}

[[ -d $out/tokenizer ]] || tnl tokenizer source="$text" "${reading[@]}" size="${VOCABULARY:-32768}" out="$out/tokenizer"
tnl prepare source="$text" "${reading[@]}" tokenizer="$out/tokenizer" validation_fraction=0.01 "${limits[@]}" \
    out="$out/corpus"

tnl train experiment=long_context_125m data.sources.text.path="$out/corpus" run.dir="$out/run" "${training[@]}"
if [[ ! -e $out/run/finished ]]; then
    echo "Training has stopped early. Run the same command to continue." >&2
    exit 1
fi
tnl compare "$out/run" out="$out/curves"

tnl export run="$out/run" out="$out/model" overwrite=true
tnl generate model="$out/model" prompt="${PROMPT:-The}" max_new_tokens=200 temperature=0.8 seed=0 | tee "$out/sample.txt"

score() {
    tnl eval model="$out/model" out="$out/$1" overwrite=true "${@:2}"
}
score scores data="$held_out" limit=1000
score needles haystack="$out/corpus" needle="$lengths" unseen_needle="$lengths" ||
    echo "Retrieval is not measured. For shorter prompts, run this again with LENGTHS=[4096]." >&2
score context data="$held_out" limit=100000 context="${CONTEXT:-[2K-4K,8K-32K]}" ||
    echo "The gain from context is not measured. For shorter documents, run this again with CONTEXT=[0-512,1K-2K]." >&2
echo "The model and its scores are in $out."
