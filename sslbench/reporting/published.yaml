knn: {all: {}}
