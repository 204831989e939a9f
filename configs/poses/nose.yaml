# Section 4.3 of Chang et al.
scales: [0.83, 1.0, 1.17]
rotations: [-6.7, 0.0, 6.7]
shifts: true
overhang: 1
