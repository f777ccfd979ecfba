- op : shift_v2
  version :
    - checkpoint : The offset can be chosen.
      action :
        - add_attr : offset
          default : 2
