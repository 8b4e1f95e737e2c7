# Starts IRkernel so that it waits for a slow reader. By default, output would be dropped.
local({
    kernel <- IRkernel:::Kernel$new(connection_file = commandArgs(trailingOnly = TRUE)[[1]])
    xpub_nodrop <- 69L
    pbdZMQ::zmq.setsockopt(kernel$sockets$iopub, xpub_nodrop, 1L)
    kernel$run()
})
