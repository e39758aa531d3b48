text: from a file of vars
