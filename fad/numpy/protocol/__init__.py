"""How a tracer answers NumPy and Python: conversion, promotion, operators, attributes and the registry."""
