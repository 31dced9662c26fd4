name: opcov gate
description: Fail a pull request that makes a PyTorch backend's operators worse.

inputs:
  base:
    description: >-
      The git ref to compare with, by its merge base. Unless `baseline` is given, the default is the
      pull request's base branch, or the commit before a push.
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
        for file in opcov-out/gate.{json,md,xml}; do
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
        BASE_BRANCH: ${{ github.event.pull_request.base.ref }}
        EVENT_BASE: ${{ github.event.merge_group.base_sha || github.event.before }}
        EVENT_HEAD: ${{ github.event.pull_request.head.sha }}
        OPCOV_CACHE_DIR: ${{ runner.temp }}/opcov-cache
        PYTHON: ${{ inputs.python }}
      run: |
        set -f
        words="$RUNNER_TEMP/opcov-arguments"
        printf '%s' "$ARGUMENTS" | xargs -r printf '%s\0' > "$words"
        extra=()
        while IFS= read -r -d '' word; do extra+=("$word"); done < "$words"

        # In a container the checkout is another user's. This step's git trusts it, and no other's.
        settings="$RUNNER_TEMP/opcov-gitconfig"
        : > "$settings"
        git config -f "$settings" include.path "${GIT_CONFIG_GLOBAL:-$HOME/.gitconfig}"
        git config -f "$settings" safe.directory "$(pwd -P)"
        export GIT_CONFIG_GLOBAL=$settings

        if [ -z "$BASE$BASELINE" ] && [ -n "$BASE_BRANCH" ]; then
          BASE=origin/$BASE_BRANCH
          wanted=+refs/heads/$BASE_BRANCH:refs/remotes/$BASE
        # A branch's first push has nothing but zeros before it.
        elif [ -z "$BASE$BASELINE" ] && [[ $EVENT_BASE == *[!0]* ]]; then
          BASE=$EVENT_BASE
        fi
        if [ -z "$BASELINE" ] && [ -f opcov.baseline ]; then BASELINE=opcov.baseline; fi

        # A merge base needs the history of both sides.
        if [ -n "$BASE$EVENT_HEAD" ] && [ "$(git rev-parse --is-shallow-repository)" = true ]; then
          git fetch -q --no-tags --unshallow origin "$(git rev-parse HEAD)" || true
        fi
        if [ -n "$EVENT_HEAD" ] && [ "${GITHUB_EVENT_NAME:-}" = pull_request_target ] \
          && ! git merge-base --is-ancestor "$EVENT_HEAD" HEAD 2> /dev/null; then
          echo "opcov: the checkout lacks the pull request's commits. Run on pull_request." >&2
          exit 2
        fi
        flags=()
        if [ -n "${wanted:-}" ]; then
          git fetch -q --no-tags origin "$wanted" || true
        elif [ -n "$BASE" ] && ! git rev-parse -q --verify --end-of-options "$BASE^{commit}" > /dev/null; then
          if git fetch -q --no-tags --end-of-options origin "${BASE#origin/}"; then BASE=FETCH_HEAD; fi
        fi
        if [ -n "$BASE" ]; then flags+=(--base "$BASE"); fi
        if [ -n "$BASELINE" ]; then flags+=(--baseline "$BASELINE"); fi
        for name in ${BACKENDS:-@$PYTHON}; do
          [[ $name == *@* ]] || name="$name@$PYTHON"
          flags+=(--backend "$name")
        done

        status=0
        "$RUNNER_TEMP/opcov/bin/opcov" gate "${flags[@]}" --out opcov-out "${extra[@]}" || status=$?
        if [ "$status" -ne 2 ] && [ -f opcov-out/gate.md ]; then
          cat opcov-out/gate.md >> "$GITHUB_STEP_SUMMARY"
        fi
        exit "$status"

    - name: Save the verdict cache
      if: always()
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/opcov-cache/verdicts.sqlite*
        key: opcov-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}-${{ strategy.job-index }}
