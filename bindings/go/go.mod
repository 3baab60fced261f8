module pyrift/rift

go 1.24
