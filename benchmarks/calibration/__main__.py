import sys

from . import calibration

if __name__ == "__main__":
    calibration(sys.argv[1:])
