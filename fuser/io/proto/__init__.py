"""What reading and writing share: protobuf's messages and its wire format."""
