python: "3.14"
build_dependencies:
  - pip
dependencies:
  - --constraint constraints.txt
  - --editable .[train]
