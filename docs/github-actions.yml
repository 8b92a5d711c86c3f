# Builds and publishes a model whenever its config changes. Copy this file to .github/workflows/ in a repository that
# holds a config.yaml. docs/shipping.md names the secret and the variables to set.
name: Publish GGUF files

on:
  workflow_dispatch:
  push:
    branches: [main]
    paths: [config.yaml, card.md]

permissions:
  contents: read

# Two runs must not upload at once.
concurrency: publish

jobs:
  publish:
    runs-on: ubuntu-latest
    env:
      MODEL: SmolLM2-135M-Instruct
      GGUFMAKE_CACHE: ${{ github.workspace }}/.llama-cpp
    steps:
      - uses: actions/checkout@v5

      - name: Fetch ggufmake
        id: ggufmake
        uses: actions/checkout@v5
        with:
          repository: ${{ vars.GGUFMAKE_REPOSITORY }}
          ref: ${{ vars.GGUFMAKE_REF }}
          path: .ggufmake

      - uses: actions/setup-python@v6
        id: python
        with:
          python-version: "3.15"

      - name: Cache the installation
        uses: actions/cache@v4
        id: installation
        with:
          path: .ggufmake/.venv
          key: venv-${{ runner.arch }}-${{ steps.python.outputs.python-version }}-${{ steps.ggufmake.outputs.commit }}

      - name: Install ggufmake
        if: steps.installation.outputs.cache-hit != 'true'
        run: make -C .ggufmake setup

      # A cache cannot be overwritten, so each run saves its own and starts from the latest.
      # ggufmake decides by content what is stale, and keeps a llama.cpp build for each kind of CPU.
      - name: Restore llama.cpp and the models
        uses: actions/cache/restore@v4
        id: work
        with:
          path: |
            .llama-cpp
            models
          key: work-${{ runner.arch }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: work-${{ runner.arch }}-

      - name: Build, measure and publish
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          source .ggufmake/.venv/bin/activate
          ggufmake "models/reports/$MODEL/index.html"
          ggufmake publish "$MODEL"

      # After a failure too, so that the next run goes on from there.
      - name: Save llama.cpp and the models
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: |
            .llama-cpp
            models
          key: ${{ steps.work.outputs.cache-primary-key }}
