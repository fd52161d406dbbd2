# From the top of the checkout: conda env create -f environment.yml
name: layoutrepro
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - make
  - pip
  # The rest comes from pip, at the pinned versions: conda-forge resolves to a broken nbdev.
  - pip:
      - -c constraints.txt
      - nbdev==2.4.14
      - fastcore==1.12.47
      - execnb==0.1.18
      - ghapi==1.1.1
      - -e .[dev]
