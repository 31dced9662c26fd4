name: opcov gate
description: Fail a pull request that makes a PyTorch backend's operators worse than its baseline.

inputs:
  baseline:
    description: The file that `opcov gate --update` wrote.
    default: opcov.baseline
  backend:
    description: The backend's name.
    default: torchax
  python:
    description: The interpreter that has this pull request's build of the backend.
    default: python
  arguments:
    description: More options for `opcov gate`, split at spaces.
    default: ""

runs:
  using: composite
  steps:
    - name: Install opcov in an environment of its own
      shell: bash
      env:
        ACTION_PATH: ${{ github.action_path }}
        PYTHON: ${{ inputs.python }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/opcov"
        # Stored traces are checked by the backend's interpreter, so this one needs no torch.
        "$RUNNER_TEMP/opcov/bin/pip" install --quiet \
          jinja2 msgspec networkx pandas platformdirs psutil rich typer uv
        "$RUNNER_TEMP/opcov/bin/pip" install --quiet --no-deps "$ACTION_PATH"

    - name: Restore the verdict cache
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/opcov-cache
        key: opcov-${{ inputs.backend }}-${{ github.run_id }}-${{ github.run_attempt }}-${{ strategy.job-index }}
        restore-keys: opcov-${{ inputs.backend }}-

    - name: Gate
      shell: bash
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        BACKEND: ${{ inputs.backend }}@${{ inputs.python }}
        BASELINE: ${{ inputs.baseline }}
        OPCOV_CACHE_DIR: ${{ runner.temp }}/opcov-cache
      run: |
        read -ra extra <<< "$ARGUMENTS"
        status=0
        "$RUNNER_TEMP/opcov/bin/opcov" gate --baseline "$BASELINE" --backend "$BACKEND" \
          --markdown opcov-out/gate.md --junit opcov-out/gate.xml "${extra[@]}" || status=$?
        if [ -f opcov-out/gate.md ]; then cat opcov-out/gate.md >> "$GITHUB_STEP_SUMMARY"; fi
        exit "$status"

    - name: Save the verdict cache
      if: always()
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/opcov-cache
        key: opcov-${{ inputs.backend }}-${{ github.run_id }}-${{ github.run_attempt }}-${{ strategy.job-index }}
