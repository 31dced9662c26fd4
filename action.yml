name: opcov gate
description: Fail a pull request that makes a PyTorch backend's operators worse.

inputs:
  base:
    description: >-
      The git ref to compare with. Unless `baseline` is given, the default is the pull request's
      base, or the commit before a push.
    default: ""
  baseline:
    description: A file that `opcov gate --update` wrote. Default, where it exists, opcov.baseline.
    default: ""
  backend:
    description: >-
      NAME or NAME@PYTHON, or several with spaces between. Default, the checkout's or the
      baseline's.
    default: ""
  python:
    description: The interpreter that has torch and what else the backend needs.
    default: python
  arguments:
    description: More options for `opcov gate`, on any number of lines. Quotes group words.
    default: ""

runs:
  using: composite
  steps:
    - name: Remove the reports of an earlier job, which a failure below would leave in place
      shell: bash
      run: |
        for file in opcov-out/{,base/}gate.{json,md,xml}; do
          if grep -qsE '^ "passed": |^\*\*(The gate|Good news)|name="opcov gate"' "$file"; then
            rm "$file"
          fi
        done

    - name: Install opcov in an environment of its own
      shell: bash
      env:
        ACTION_PATH: ${{ github.action_path }}
        PYTHON: ${{ inputs.python }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/opcov"
        own="$RUNNER_TEMP/opcov/bin/python"
        "$own" -m pip install --quiet --no-deps "$ACTION_PATH"
        # Cases are made and run by the backend's interpreter, so this one needs no torch.
        "$own" -I -c 'import importlib.metadata as m; print(*m.requires("opcov"), sep="\n")' \
          | grep -v -e '^torch' -e 'extra ==' > "$RUNNER_TEMP/opcov/requirements.txt"
        "$own" -m pip install --quiet -r "$RUNNER_TEMP/opcov/requirements.txt"

    - name: Restore the verdict cache
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/opcov-cache/verdicts.sqlite*
        key: opcov-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}-${{ strategy.job-index }}
        restore-keys: opcov-${{ github.job }}-

    - name: Gate
      shell: bash
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        BACKENDS: ${{ inputs.backend }}
        BASE: ${{ inputs.base }}
        BASELINE: ${{ inputs.baseline }}
        EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
        OPCOV_CACHE_DIR: ${{ runner.temp }}/opcov-cache
        PYTHON: ${{ inputs.python }}
      run: |
        set -f
        words="$RUNNER_TEMP/opcov-arguments"
        printf '%s' "$ARGUMENTS" | xargs -r printf '%s\0' > "$words"
        extra=()
        while IFS= read -r -d '' word; do extra+=("$word"); done < "$words"
        status=0
        gate() {
          local out=$1 names=$2 flags=()
          shift 2
          for name in $names; do
            [[ $name == *@* ]] || name="$name@$PYTHON"
            flags+=(--backend "$name")
          done
          local code=0
          "$RUNNER_TEMP/opcov/bin/opcov" gate "$@" "${flags[@]}" --out "$out" "${extra[@]}" || code=$?
          if [ "$code" -gt 0 ]; then status=$code; fi
          if [ "$code" -lt 2 ] && [ -f "$out/gate.md" ]; then cat "$out/gate.md" >> "$words.md"; fi
        }
        : > "$words.md"
        # A branch's first push has nothing but zeros before it.
        if [ -z "$BASE$BASELINE" ] && [[ $EVENT_BASE == *[!0]* ]]; then BASE=$EVENT_BASE; fi
        if [ -z "$BASELINE" ] && [ -f opcov.baseline ]; then BASELINE=opcov.baseline; fi
        if [ -n "$BASE" ]; then
          if ! git rev-parse -q --verify --end-of-options "$BASE^{commit}" > /dev/null; then
            depth=$([ "$(git rev-parse --is-shallow-repository)" = false ] || echo --depth=1)
            if git fetch -q --no-tags $depth origin --end-of-options "$BASE"; then BASE=FETCH_HEAD; fi
          fi
          gate "opcov-out${BASELINE:+/base}" "${BACKENDS:-@$PYTHON}" --base "$BASE"
        fi
        if [ -n "$BASELINE" ]; then
          recorded=$(awk '$1 == "backend" { print $2 }' "$BASELINE" || true)
          gate opcov-out "${BACKENDS:-$recorded}" --baseline "$BASELINE"
        fi
        if [ -z "$BASE$BASELINE" ]; then gate opcov-out "$BACKENDS"; fi
        # GitHub drops a summary of more than 1 MiB.
        head -c 1040000 "$words.md" >> "$GITHUB_STEP_SUMMARY"
        exit "$status"

    - name: Save the verdict cache
      if: always()
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/opcov-cache/verdicts.sqlite*
        key: opcov-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}-${{ strategy.job-index }}
