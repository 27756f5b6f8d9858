#!/usr/bin/env bash
# Sourced by the recipes' run.sh, after it has set $recipe_directory. It sets up the environment, and defines
# parse_options and run_stage.

script_path=$(readlink -f "${BASH_SOURCE[1]}")

# path.sh and cmd.sh come from the working directory, or else from the recipe's.
for setup_file in path.sh cmd.sh; do
  # shellcheck source=/dev/null
  if [[ -f $setup_file ]]; then
    . "./$setup_file"
  elif [[ -f ${recipe_directory:?}/$setup_file ]]; then
    . "$recipe_directory/$setup_file"
  fi
done
set -euo pipefail
PATH=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")/bin:$PATH

# Sets $stage, $stop_stage, $exp and $data from the arguments, and collects the options of 'sslkd run' in $run_options.
# With --help or --dry-run, it calls 'sslkd run' once and exits.
parse_options() {
  local name value dry_run=false
  data=''
  # The last value of an option wins, so the recipe's come before the user's.
  run_options=(--exp "$exp")
  if [[ ${train_cmd:-} ]]; then run_options+=(--cmd "$train_cmd"); fi
  if [[ ${cuda_cmd:-} ]]; then run_options+=(--train-cmd "$cuda_cmd"); fi
  if [[ -f $recipe_directory/conf/run.yaml ]]; then run_options+=(--config "$recipe_directory/conf/run.yaml"); fi
  if grep -qs '^[^#]*--' "$recipe_directory/conf/mfcc.conf"; then
    run_options+=(--mfcc-config "$recipe_directory/conf/mfcc.conf")
  fi

  while [[ $# -gt 0 ]]; do
    name=${1%%=*}
    name=${name,,}
    name=${name//_/-}
    case $name in
      -h | --help) exec sslkd run --help ;;
      --dry-run | --stage | --stop-stage | --exp | --data | --config | --mfcc-config | --fbank-config) ;;
      *) run_options+=("$1") && shift && continue ;;
    esac
    if [[ $1 == *=* ]]; then
      value=${1#*=}
    elif [[ $name == --dry-run && ($# -eq 1 || ${2,,} != @(true|false)) ]]; then
      value=true
    else
      [[ $# -gt 1 ]] || exit_with_usage_error "$1 requires a value"
      shift
      value=$1
    fi
    shift
    case $name in
      --dry-run) dry_run=$value ;;
      --stage) stage=$value ;;
      --stop-stage) stop_stage=$value ;;
      --exp) exp=$value && run_options+=(--exp "$value") ;;
      --data) data=$value && run_options+=(--data "$value") ;;
      *) add_config_option "$name" "$value" ;;
    esac
  done

  data=${data:-$exp/data}
  if [[ $stage != *(0)[0-7] || $stop_stage != *(0)[0-7] || $stage -gt $stop_stage ]]; then
    exit_with_usage_error "expected 0 <= --stage <= --stop-stage <= 7, but got --stage $stage and --stop-stage $stop_stage"
  fi
  if [[ ${dry_run,,} != @(false|f|no|n|off|0) ]]; then
    exec sslkd run --stage "$stage" --stop-stage "$stop_stage" "--dry-run=$dry_run" "${run_options[@]}"
  fi
}

# Adds the option $1, whose value $2 is a file that every stage reads. A pipe can be read only once, so it is copied
# to a file that is unlinked at once and stays open until the script ends.
add_config_option() {
  local path=$2 descriptor
  if [[ -p $path ]]; then
    path=$(mktemp)
    cat "$2" >"$path"
    exec {descriptor}<"$path"
    rm "$path"
    path=/dev/fd/$descriptor
  fi
  run_options+=("$1" "$path")
}

exit_with_usage_error() {
  echo "$0: error: $1" >&2
  exit 2
}

# Prints the last selected stage whose unedited block follows that of stage $1 with no command in between. The script $2
# calls run_stage for stage $1 on line $3.
find_last_adjacent_stage() {
  local last=$1 following block
  following=$(tail -n "+$3" "$2" | sed -E 's/^[[:space:]]+//; /^(#|$)/d' | tr '\n' ';')
  while [[ $last -lt $stop_stage ]]; do
    block="run_stage $last;fi;if [ \$stage -le $((last + 1)) ] && [ \$stop_stage -ge $((last + 1)) ]; then;"
    [[ $following == "${block}run_stage $((last + 1));"* ]] || break
    following=${following#"$block"}
    last=$((last + 1))
  done
  echo "$last"
}

# Runs stage $1. Adjacent blocks share one call of 'sslkd run', which overlaps their steps and loads PyTorch once.
merged_block_count=0
run_stage() {
  if [[ $merged_block_count -gt 0 ]]; then
    merged_block_count=$((merged_block_count - 1))
    return
  fi
  local last
  last=$(find_last_adjacent_stage "$1" "$script_path" "${BASH_LINENO[0]}")
  merged_block_count=$((last - $1))
  # It runs in the background, because bash defers a trap until a foreground command has ended.
  trap 'kill $!; wait $!; exit' INT TERM
  sslkd run --stage "$1" --stop-stage "$last" "${run_options[@]}" <&0 &
  wait $!
  trap - INT TERM
}
