- op : dropout
  version :
    - checkpoint : Dropout can scale while training.
      action :
        - add_attr : dropout_implementation
          comment : A program without it scales at inference.
          default : downgrade_in_infer
