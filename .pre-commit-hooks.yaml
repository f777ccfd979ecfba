- id: opwright-generate
  name: opwright generate
  description: Checks the specs, and brings the generated package up to date.
  entry: opwright generate
  language: python
  pass_filenames: false
  always_run: true

- id: opwright-check
  name: opwright check
  description: Checks the specs, for a library that does not commit its package.
  entry: opwright check
  language: python
  pass_filenames: false
  always_run: true
