# The hooks run the targets of `make lint`, so both use the same tools, versions and files.
# clang-tidy is too slow for a commit.
repos:
  - repo: local
    hooks:
      - id: lint-python
        name: ruff and mypy
        entry: make --no-print-directory lint-python
        language: system
        types_or: [python, pyi, toml, markdown]
        pass_filenames: false
      - id: lint-format
        name: clang-format
        entry: make --no-print-directory lint-format
        language: system
        files: \.(cpp|h|clang-format)$
        pass_filenames: false
