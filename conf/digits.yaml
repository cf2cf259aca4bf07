# The defaults: scikit-learn's digits, which need no download.
method: fedsap
data:
  source: digits
