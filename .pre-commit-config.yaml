repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ./in-venv ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ./in-venv ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: ./in-venv mypy
        language: system
        types: [python]
        pass_filenames: false
