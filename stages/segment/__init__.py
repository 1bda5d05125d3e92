"""Where the tissue is: from an overview picture to outlines in level-0 pixels."""
