site_name: pyrift
site_dir: build/site
strict: true
use_directory_urls: false # so that the site also opens from the disk

theme: readthedocs
extra_css: [site.css]

hooks: [scripts/site/outside.py, scripts/site/reference.py]
watch: [README.md, CHANGELOG.md]

markdown_extensions:
  - attr_list
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /source/

nav:
  - Start:
      - Overview: index.md
      - install.md
      - tutorial.md
      - changelog.md
  - Guides:
      - bad-batches.md
      - memory.md
      - transformers.md
      - muon.md
      - distributed.md
      - c.md
      - averaging.md
      - checkpoints.md
      - sparse.md
      - graphs.md
  - Interfaces:
      - torch.md
      - torch-state.md
      - python.md
      - losses.md
      - jax.md
      - rust.md
      - go.md
      - languages.md
      - api.md
  - Reference:
      - guarantee.md
      - formats.md
      - cuda.md
      - metal.md
      - performance.md
      - hardware.md
  - Contributing:
      - architecture.md
      - development.md
