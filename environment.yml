# From the checkout: conda env create -f environment.yml && conda activate rslr
name: rslr
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch>=2.11
  - torchvision>=0.26
  - jupyterlab
  - matplotlib
  - pandas
  - quarto
  - scikit-learn
  - pip
  - pip:
      - --editable .[dev]
