site_name: handoff-gate
site_description: Stop a planner from having the same job done twice, and measure what delegation costs.
use_directory_urls: false # The built site can then be opened from disk.
exclude_docs: "*.py*"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

hooks: [docs/generate.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [plugin, graphs, harness, evals, cohorts]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: [tool_node]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here: index.md
  - Tutorials:
      - tutorials/gate.md
      - tutorials/compare.md
      - tutorials/plan-fit-5.md
      - tutorials/trace-to-test.md
  - Understanding:
      - concepts.md
      - alternatives.md
      - measurements.md
  - Using the gate:
      - how-to/hosts.md
      - how-to/jobs.md
      - how-to/polling.md
      - how-to/approvals.md
      - how-to/crashes.md
      - how-to/rollout.md
      - how-to/companions.md
  - Measuring:
      - how-to/own-app.md
      - how-to/cases.md
      - how-to/runs.md
      - how-to/ci.md
      - how-to/results.md
      - how-to/delegation.md
      - how-to/routing.md
  - Reference:
      - reference/gate-api.md
      - reference/gate.md
      - reference/commands.md
      - reference/python-api.md
      - reference/cohorts.md
      - reference/runs.md
      - reference/models.md
      - reference/reports.md
      - reference/review.md
      - reference/playback.md
      - reference/appworld.md
      - reference/suites.md
      - reference/delegation.md
      - reference/routing.md
