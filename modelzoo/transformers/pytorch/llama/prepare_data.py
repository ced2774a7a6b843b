"""Turn text into training data. `python prepare_data.py --help` lists the flags."""

from modelzoo.transformers.data_processing.text_to_hdf5 import main

if __name__ == "__main__":
    main()
