project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml
    code-overflow: wrap
    css: styles.css
    grid:
      sidebar-width: 240px
      body-width: 1050px
      margin-width: 180px

website:
  title: RSLR
  search: true
  sidebar:
    style: docked
    collapse-level: 1

metadata-files: [sidebar.yml]
