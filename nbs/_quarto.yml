project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true

website:
  title: RSLR
  search: true
  sidebar:
    style: docked
    collapse-level: 1

metadata-files: [sidebar.yml]
