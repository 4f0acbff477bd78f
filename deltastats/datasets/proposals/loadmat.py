"""A script that pickles the `boxes` and `images` of a .mat file to standard output.

It runs in a subprocess because SciPy's reader can crash on a damaged file.
"""

import pickle
import sys

if __name__ == "__main__":
    from scipy.io import loadmat

    content = loadmat(sys.argv[1], variable_names=["boxes", "images"], appendmat=False)
    pickle.dump(content, sys.stdout.buffer)
