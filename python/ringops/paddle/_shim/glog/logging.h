// Paddle's headers include glog's, which its wheel lacks. What the shim uses of them logs nothing.
